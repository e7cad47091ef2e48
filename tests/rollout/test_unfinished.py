"""A response that is cut off, or never ends its thinking, earns what saying nothing earns."""

import asyncio
import itertools

import numpy as np
import pytest
import torch

from support import tiny
from verl_brorl.rewards.thinking import opens_thinking
from verl_brorl.rollout.jobs import Job
from verl_brorl.rollout.scoring.client import RewardPool, Unfinished
from verl_brorl.rollout.scoring.messages import Fault, Turn, checked_reward
from verl_brorl.rollout.trajectories import Trajectory
from verl_brorl.rows import TRAIN, VALIDATION, Row
from verl_brorl.text.chat_tokens import rollout_context

END = tiny.EOS


def scored(
    texts, function, partition=TRAIN, prompt="?", limit=4, positions=99, engine="vllm", special=False, own=False
):
    """Each response's score and verdict. A part of one in brackets is a tool's output."""
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=special)

    class Client:
        async def score(self, prompt, rollouts):
            said = {
                n: tokenizer.decode(turns[-1].response_ids, skip_special_tokens=True) for n, turns in rollouts.items()
            }
            values = {n: function(said[n], len(turns[-1].response_ids)) for n, turns in rollouts.items()}
            return {n: v if isinstance(v, Fault) else checked_reward(v, {"acc": v}) for n, v in values.items()}

    trajectories, prompt_ids = [], tokenizer.encode(prompt)
    for number, text in enumerate(texts):
        parts = [tokenizer.encode(part) for part in text.replace("]", "[").split("[")]
        ids, mask = sum(parts, []), [1 - place % 2 for place, part in enumerate(parts) for _ in part]  # noqa: RUF017
        row = Row("uid", number, 0, len(prompt_ids), len(ids), sum(mask), 2, 1, 0, 0)
        fields = {"input_ids": torch.tensor(prompt_ids + ids), "loss_mask": torch.tensor(mask)}
        trajectories.append(Trajectory([row], [fields], [Turn(np.array(prompt_ids), np.array(ids), 2, {})]))
        if own:  # the agent loop has scored it
            trajectories[-1].reward = checked_reward(value := function(text, len(ids)), {"acc": value})
    pool = RewardPool([], Unfinished(tokenizer, {0}, limit, rollout_context({"name": engine}, positions), True), "acc")
    pool._clients = itertools.repeat(Client())
    asyncio.run(pool.score(Job("uid", partition, 1, 1, {}, range(len(texts))), trajectories))
    assert all(each.reward.info["acc"] == each.reward.score for each in trajectories)
    return [(pytest.approx(each.reward.score), each.reward.is_right) for each in trajectories]


def pays_one(text, length):
    return float("1" in text)


@pytest.mark.parametrize(
    ("options", "wrong"),
    [
        ({}, [2]),
        ({"positions": 4}, [0, 2]),
        ({"positions": 6, "engine": "sglang"}, [0, 2]),
        ({"partition": VALIDATION}, []),
    ],
)
def test_a_response_that_the_limit_ended_is_wrong(options, wrong):
    verdicts = scored(["111", f"111{END}", "1111"], pays_one, **options)
    assert verdicts == [(number not in wrong,) * 2 for number in range(3)]


@pytest.mark.parametrize(
    ("function", "score"),
    [
        (lambda text, length: 1 if "1" in text else -1, -1),
        (lambda text, length: 1 if "1" in text else 0.1, 0.1),
        (lambda text, length: (1 if "1" in text else -1) - length / 10, -1.4),  # as DAPO's manager penalises
        (lambda text, length: -len(text) / 10, -0.4),  # saying nothing must not become a way to a better score
        (lambda text, length: 1, 0),
        (lambda text, length: 1 if text else Fault("reward_error", "it is empty"), 0),
    ],
)
def test_it_earns_no_more_than_a_blank_response_of_its_length(function, score):
    assert scored(["1111", "2221"], function) == [(score, False)] * 2


@pytest.mark.parametrize("wrong", [-1, 0.1])
def test_under_an_agent_loops_own_scores_it_earns_what_a_wrong_response_does(wrong):
    verdicts = scored(["1111", f"2{END}", f"1{END}"], lambda text, _: 1 if "1" in text else wrong, own=True)
    assert verdicts == [(wrong, False), (wrong, False), (1, True)]


@pytest.mark.parametrize("partition", [TRAIN, VALIDATION])
@pytest.mark.parametrize("special", [False, True])
def test_thinking_that_the_prompt_opened_must_be_closed(partition, special):
    texts = [f"1{END}", f"2</think>1{END}", f"2</think>3[4<think>]1{END}", f"2[4<think>]</think>1{END}"]
    options = {"partition": partition, "limit": 99, "special": special}
    assert scored(texts, pays_one, prompt="?<think> ", **options) == [(0, False), (1, True), (0, False), (1, True)]
    assert scored([f"2[4]1{END}"], pays_one, prompt="?<think>", **options) == [(0, False)]
    assert scored(texts[:1], pays_one, prompt="?<think></think>", **options) == [(1, True)]


@pytest.mark.parametrize("before", ["", "A prompt of ordinary length. " * 9])
def test_only_a_tag_at_the_prompts_end_opens_the_thinking(before):
    endings = ["<think>\n", "[THINK]", "<seed:think>", "<think>\n\n</think>\n\n", "Use <think> tags.", ""]
    assert [opens_thinking(before + ending) for ending in endings] == [True] * 3 + [False] * 3


def test_the_recipes_that_follow_prorl_count_a_cut_off_response_as_wrong(recipe_with):
    recipes = ("prorl", "brorl", "brorl_plus", "adaptive", "rl_plus", "plugin")
    assert [recipe_with(recipe).brorl.cut_off_is_wrong for recipe in recipes] == [True] * 4 + [False] * 2
