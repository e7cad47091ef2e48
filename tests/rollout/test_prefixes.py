"""A prefix never gives the answer away, and its rollouts have the tokens of one that wrote it."""

import asyncio
import json
from types import SimpleNamespace

import numpy as np
import pytest

from support import tiny
from support.families import FAMILIES, save_family
from support.scripted import job_for, scripted_generator
from verl_brorl.config.settings import Settings
from verl_brorl.record.successes import Success
from verl_brorl.rollout.experts import ExpertRows
from verl_brorl.rollout.prefixes import Prefixes
from verl_brorl.rollout.scoring.messages import Fault, Reward
from verl_brorl.rollout.trajectories import SuccessFinder
from verl_brorl.rows import Outcome
from verl_brorl.text.prefixes import answer_start_index

QUESTION = [{"role": "user", "content": "20 + 22?"}]


@pytest.mark.parametrize(
    ("trace", "gold"),
    [
        ("We add 20 and 22 to get |42. Let me check. So \\boxed{42}", "42"),
        ("From 142, 4.2, 420, 42.5 and x^{4}2 we get |42.0 in all", 42),
        ("It costs $|1,000 in all. #### 1000", "1000"),
        ("Take x^2 and a_2, which makes |two of them", "2"),
        ("Half of 3/4 is not it, but |1/2 is", "\\frac12"),
        ("so we have \\dfrac{|3}{4} here", "3/4"),
        ("That is |2π in all", "2\\pi"),
        ("Then x is |5, and we check it", "x=5"),
        ("A fails, and a cat is not B, so |C is left", "C"),
        ("We get |7 or else 9", ["9", "7"]),
        ("首都是|北京。", "北京"),
        ("That is |0.75 exactly, so \\boxed{0.75}", "\\frac{3}{4}"),
        ("Having added them, the |answer is forty-two", "42"),
        ("Reverse it: |olleh, so <answer>olleh</answer>", None),
        ("Reverse it: |olleh, and now", json.dumps({"gym_task": "t", "entry": {"answer": "olleh"}})),
        ("<think>We think about it at some length here.|</think>It is done", "42"),
        ("<think>\n\n</think>\n#### Step one of many\nAdd|", "42"),
        ("Sort. ```python\nprint|(sorted(x))\n``` Done", '{"inputs": []}'),
        ("Close them with |)]) now", ")])"),
        ("A partial solution, which stops before|", "42"),
    ],
)
def test_where_a_trace_gives_its_answer_away(trace, gold):
    assert answer_start_index(trace.replace("|", ""), gold) == trace.index("|")


@pytest.fixture
def generator_for(recipe_with, tmp_path):
    def generator_for(*texts, family=None, limit=16):
        model = save_family(family, tmp_path / "model") if family else tiny.save_model(tmp_path / "model")
        flags = (f"actor_rollout_ref.model.path={model}", f"data.max_response_length={limit}")
        return scripted_generator(recipe_with("adaptive", *flags), *texts)

    return generator_for


def continued(generator, trace, share=0.5, pays=lambda text: False, own=None, **columns):
    """The prefix's text, the outcome, and a rollout if the server has a text for one."""

    async def verdict(job, trajectory):
        right = pays(generator.tokenizer.decode(trajectory.turns[0].response_ids, skip_special_tokens=True))
        return right if isinstance(right, Fault) else Reward(float(right), {}, right)

    async def run():
        job.prefix = await Prefixes(generator, SimpleNamespace(verdict=verdict)).choose(job, outcome)
        run_loop, _ = await generator.prepare(job)
        return await generator.roll_out(job, 0, run_loop, outcome) if generator.llm_client.texts else None

    job, outcome = job_for(QUESTION, trace, reward_model={"ground_truth": "42"}, **columns), Outcome()
    job.prefix_share, job.own_success, generator._single_turn = share, own, None
    rollout = asyncio.run(run())
    return generator.tokenizer.decode(job.prefix), outcome, rollout


@pytest.mark.costly
def test_which_prefix_a_job_gets(generator_for):
    generator, own = generator_for(), Success(None, np.array([2, 3, 4, 5, 0], np.int32))

    def chosen(*arguments, **options):
        text, outcome, _ = continued(generator, *arguments, **options)
        return text, outcome.prefix_share, *outcome.experts, outcome.own_traces

    assert chosen("1+2+3+4+5+6+") == ("1+2+3+", 0.5, "used", 0)
    assert chosen("1+2=42+3+4=9", 0.875) == ("1+2=", 1 / 3, "used", 0)
    assert chosen("1+" * 50, 0.875) == ("1+" * 7, 0.875, "used", 0)  # of the limit
    assert chosen("1+2+3+4+5+6+", pays=lambda text: "3" in text) == ("1+2", 0.25, "used", 0)
    assert chosen(["42=1+2+3", "5+6+"]) == ("5+", 0.5, "used", 0)
    assert chosen("42=1+2+3") == chosen("1+2+", pays=lambda text: True) == ("", 0, "gives_away", 0)
    assert chosen("1+2+", pays=lambda text: Fault("reward_error", "broke")) == ("", 0, "unscored", 0)
    assert chosen(None) == ("", 0, "missing", 0)
    assert chosen("1+2+", agent_name="tool_agent") == ("", 0, "not_single_turn", 0)
    assert chosen("5+6+", own=own) == ("5+", 0.5, "used", 0)
    assert chosen("42", own=own) == chosen(None, own=Success("1234")) == ("12", 0.5, "used", 1)


@pytest.mark.costly
@pytest.mark.parametrize("family", FAMILIES)
def test_a_prefix_is_the_start_of_the_experts_tokens_and_outside_the_loss(generator_for, family):
    generator = generator_for(" and so on", family=family, limit=512)
    trace = "<think>\nFirst add the tens, and then add the ones. That makes 42.\n</think>\n\nIt is 42."
    text, _, rollout = continued(generator, trace, share=0.875)
    assert "That makes" in text
    assert "4" not in text
    (row,), (fields,), (turn,) = rollout.rows, rollout.fields, rollout.turns
    whole = Prefixes(generator, None)._encoder.encode(turn.prompt_ids.tolist(), trace)
    written = generator.tokenizer.encode(" and so on", add_special_tokens=False)
    assert turn.response_ids.tolist() == whole[: row.prefix_len] + written
    assert fields["loss_mask"].tolist() == [0] * row.prefix_len + [1] * len(written)
    assert fields["rollout_log_probs"].tolist() == [0] * row.prefix_len + [-1] * len(written)


@pytest.mark.costly
def test_a_tool_agents_success_comes_back_as_an_expert_with_its_mask_and_probabilities(generator_for):
    generator, job, outcome = generator_for(), job_for(QUESTION), Outcome()
    job.is_later = True

    async def pay(job, trajectories):
        trajectories[0].reward = Reward(1.0, {}, True)

    async def run():
        _, prompt_only_output = await generator.prepare(job)
        answer = {"response_ids": [3, 4, 5, 0], "response_mask": [1, 0, 1, 1], "response_logprobs": [-0.1, 0, -2, -3]}
        found = generator.trajectory(job, 0, [prompt_only_output.model_copy(update=answer | {"num_turns": 4})])
        found.rows[0].correct, outcome.rows = True, found.rows
        SuccessFinder(Settings(), generator.tokenizer, {0}).add_first_success(job, [found], outcome)
        job.own_success = outcome.success[1]
        return found, *await ExpertRows(generator, SimpleNamespace(score=pay)).build_experts(
            job, prompt_only_output, outcome
        )

    found, expert = asyncio.run(run())
    assert {name: values.tolist() for name, values in expert.fields[0].items()} == {
        name: values.tolist() for name, values in found.fields[0].items()
    }
    assert (expert.rows[0].has_teacher, expert.rows[0].num_turns, outcome.own_traces) == (True, 4, 1)
    assert job.own_success.text is None  # with a tool's output, it is no trace for `prepare`
