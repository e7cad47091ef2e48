"""verl's GRPO command for GSM8K with one flag added, on the real vLLM, with verl's own scorer and optimiser."""

import dataclasses
import math
import string

import pytest
import torch

from support import tiny
from support.adaptive import is_retry
from support.commands import ACTOR, GRPO, MODEL, ROLLOUT
from support.engines import NO_CPU_PREFLIGHT, VLLM
from support.families import PUBLIC_DATA
from support.launcher import read_lines
from support.oracle import Method

pytestmark = [pytest.mark.e2e, pytest.mark.slow]

CHARACTERS = string.digits + string.ascii_letters + string.punctuation + " \n"
RESPONSE_LENGTH = 200
INSTRUCTION = 'Let\'s think step by step and output the final answer after "####".'


def statistics(model, row):
    prompt, response = ([CHARACTERS.index(each) + 1 for each in row[key]] for key in ("input", "output"))
    response += [0] if len(response) < RESPONSE_LENGTH else []
    probs = model(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1].softmax(-1)
    return probs[range(len(response)), response], -(probs * probs.log()).sum(-1)


OF_THE_COMMAND = Method(clip=(0.8, 1.2), kl=0.001, entropy=0, token_mean=True, statistics=statistics)


@pytest.fixture(scope="module")
def gsm8k(tmp_path_factory):
    """The data as verl's script writes it, and a model that guesses the commonest answers."""
    if not (problems := read_lines(PUBLIC_DATA / "gsm8k_test.jsonl")):
        pytest.skip(f"gsm8k_test.jsonl is not in {PUBLIC_DATA}")
    folder = tmp_path_factory.mktemp("gsm8k")
    rows = [
        {
            "data_source": "openai/gsm8k",
            "prompt": [{"role": "user", "content": f"{problem['question']} {INSTRUCTION}"}],
            "reward_model": {"style": "rule", "ground_truth": problem["answer"].split("#### ")[1].replace(",", "")},
            "extra_info": {"index": index} | problem,
        }
        for index, problem in enumerate(problems)
    ]
    tiny.save_rows(folder / "train.parquet", rows)
    tiny.save_rows(folder / "test.parquet", rows[:8])
    model = tiny.make_model(hidden_size=64, characters=CHARACTERS, positions=1024).train()
    tokenizer, optimizer = tiny.make_tokenizer(CHARACTERS), torch.optim.Adam(model.parameters(), 3e-3)
    for step in range(300):
        prompt = tokenizer.encode(rows[step]["prompt"][0]["content"] + "?")
        answer = [*tokenizer.encode(f"#### {(2, 3, 4, 5, 6, 8, 10, 12, 15, 20)[step % 10]}"), 0]
        model(torch.tensor([prompt + answer]), labels=torch.tensor([[-100] * len(prompt) + answer])).loss.backward()
        optimizer.param_groups[0]["lr"] = 3e-3 * (1 - step / 300)
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    return folder


@pytest.fixture
def train(launch, gsm8k, tmp_path):
    def train(prompts, *flags):
        sizes = [
            f"{MODEL}.path={gsm8k}/model",
            f"data.train_files={gsm8k}/train.parquet",
            f"data.val_files={gsm8k}/test.parquet",
            f"data.train_batch_size={prompts}",
            f"{ACTOR}.ppo_mini_batch_size={prompts}",
            "data.max_prompt_length=256",
            f"data.max_response_length={RESPONSE_LENGTH}",
            f"{ACTOR}.ppo_max_token_len_per_gpu=1024",
            f"{ROLLOUT}.tensor_model_parallel_size=1",
            "trainer.n_gpus_per_node=1",
            "trainer.total_training_steps=2",
            "trainer.save_freq=1",
        ]
        command = dataclasses.replace(launch, inputs=gsm8k).command
        run = command(tmp_path, *GRPO, *sizes, "+recipe=cpu", NO_CPU_PREFLIGHT, *VLLM, *flags)
        assert "verl's own, chosen by data_source" in run.log
        assert "val-core/openai/gsm8k/acc/mean@1" in run.metrics[2]
        assert all(run.metrics[step]["training/rollout_probs_diff_max"] < 1e-4 for step in (1, 2))
        return run

    return train


def assert_matches(run, method, n, **other_method):
    errors = [method.error_under_adam(run, step, n) for step in (1, 2)]
    print(errors)
    assert max(errors) < 1e-4
    assert dataclasses.replace(method, **other_method).error_under_adam(run, 2, n) > 1e-3


def test_adaptive(train):
    run = train(192, "+method=adaptive")  # a quarter are retried, and about a tenth of those succeed
    assert "algorithm.adv_estimator=maxrl (you had grpo)" in run.log
    groups = run.groups(1) + run.groups(2)
    assert min(map(len, groups)) == 5
    assert any(is_retry(group) and any(row["weight"] for row in group) for group in groups)
    method = dataclasses.replace(OF_THE_COMMAND, maxrl=True, whole_groups=True, train_rows=2)
    assert_matches(run, method, 5, maxrl=False, by_deviation=True)


def test_brorl(train):
    run = train(40, "+method=brorl", "brorl.n=20")
    assert {len(group) for group in run.groups(1)} == {20}
    assert run.metrics[1]["actor/lr"] == pytest.approx(1e-6 * math.sqrt(20 / 5))
    assert_matches(run, dataclasses.replace(OF_THE_COMMAND, by_deviation=True), 20, by_deviation=False)


def test_rl_plus(train):
    run = train(24, "+method=rl_plus", "brorl.expert.key=extra_info.answer")
    assert {len(group) for group in run.groups(1)} == {5}
    assert sum(row["is_expert"] for row in run.rows(1)) >= 5
    assert_matches(run, dataclasses.replace(OF_THE_COMMAND, clip=None), 5, gamma=0)
