"""Prompts that take the adaptive recipe down each of its paths, and what every such run must show."""

import numpy as np
import pytest

from support import tiny
from support.oracle import Method

N, TRAIN_ROWS, MAX_N, FACTOR = 4, 2, 96, 4
METHOD = Method(
    maxrl=True,
    whole_groups=True,
    train_rows=TRAIN_ROWS,
    ratio="supervised",
    gamma=0,
    clip=(0.8, 1.28),
    kl=0.05,
    entropy=0.05,
    token_mean=True,
    rate=0.2,
)
FLAGS = (
    "brorl.expert.key=target",
    f"brorl.grow.max_n={MAX_N}",
    f"brorl.grow.factor={FACTOR}",
    "brorl.grow.budget=20",
    f"brorl.grow.train_rows={TRAIN_ROWS}",
    f"actor_rollout_ref.rollout.n={N}",
    f"actor_rollout_ref.actor.kl_loss_coef={METHOD.kl}",
    f"actor_rollout_ref.actor.entropy_coeff={METHOD.entropy}",
    "data.train_batch_size=8",
    "data.shuffle=false",
)
# For each, a response is right if it holds the gold, and the trace is the gold or missing.
KINDS = {
    "always right": ("", None),
    "hopeless": ("1234567", None),
    "taught": ("1234567", "1234567"),
    "rescued": ("later", None),  # tests/support/reward.py fails its first round, and passes one rollout of its retry
    "ordinary": ("3", None),
}
MIXED = ["always right", "hopeless", "taught", "rescued", "ordinary", "ordinary", "taught", "rescued"]
TAUGHT = ["always right", "hopeless", "taught", "hopeless"] * 2  # no retry of these has anything to teach
BARREN = ["always right", "hopeless"] * 4


def save_steps(path, *steps):
    rows = [
        tiny.problem(number, reward_model={"ground_truth": KINDS[kind][0], "style": "rule"}, target=KINDS[kind][1])
        for number, kind in enumerate(kind for kinds in steps for kind in kinds)
    ]
    return f"data.train_files={tiny.save_rows(path, rows)}"


def is_retry(group):
    return all(row["is_later"] for row in group)


def expected_retries(run, step):
    """Each prompt that should come back in this step of a synchronous run, with its size and its earlier rollouts."""
    if step == 1:
        return {}
    before = expected_retries(run, step - 1)
    failed = [group for group in run.groups(step - 1) if not any(row["correct"] for row in group)]
    had = {(prompt := group[0]["input"]): len(group) + before.get(prompt, (0, 0))[1] for group in failed}
    return {prompt: (min(FACTOR * each, MAX_N) - each, each) for prompt, each in had.items() if each < MAX_N}


def assert_growth(run, step):
    """For a synchronous run of KINDS, in which no prompt is new twice."""
    metrics, groups, expected = run.metrics[step], run.groups(step), expected_retries(run, step)
    new, retries = groups[:8], groups[8:]
    assert [is_retry(group) for group in groups] == [False] * 8 + [True] * len(expected)
    assert {group[0]["input"]: len(group) for group in retries} == {key: size for key, (size, _) in expected.items()}
    taught = [group for group in new if len(group) > N]
    assert [[row["is_expert"] for row in group] for group in taught] == [[False] * N + [True]] * len(taught)
    assert metrics["brorl/expert/used"] == len(taught)
    assert all(row["weight"] == 0 for group in groups if not METHOD.trains_on(group) for row in group)
    rescued = [group for group in retries if any(row["correct"] for row in group)]
    assert all(group in rescued for group in retries if group[0]["gts"] == "later")
    accuracy = np.mean([row["correct"] for group in new for row in group[:N]])
    for name in ("brorl/rollout/accuracy", "brorl/reward/acc", "critic/score/mean"):
        assert metrics[name] == pytest.approx(accuracy)
    assert metrics["brorl/grow/extra_share"] == pytest.approx(sum(map(len, retries)) / (8 * N))
    assert (metrics["brorl/grow/retried"], metrics["brorl/grow/rescued"]) == (len(retries), len(rescued) / 8)
    assert metrics["brorl/grow/cap"] == max(map(sum, expected.values()), default=max(map(len, new)))
    assert metrics["brorl/trained/row_share"] == pytest.approx(np.mean([row["weight"] > 0 for row in run.rows(step)]))


def assert_growth_in_an_async_mode(run, steps):
    """A retry ends in no fixed step, but it follows a failure, has the next size, and takes no new prompt's place."""
    had = {}
    for step in steps:
        groups = run.groups(step)
        assert sum(not is_retry(group) for group in groups) == 8
        for group in sorted(groups, key=lambda group: (is_retry(group), len(group))):
            prompt = group[0]["input"]
            if is_retry(group) and prompt in had:  # or else its first group still waits for a batch
                assert len(group) in (12, 48, 32)
                assert had[prompt] is not None
            had[prompt] = None if any(row["correct"] for row in group) else had.get(prompt, 0) + len(group)
    assert all(each is None or each <= MAX_N for each in had.values())
    retries = [group for step in steps for group in run.groups(step) if is_retry(group)]
    assert len({(group[0]["input"], len(group)) for group in retries}) == len(retries)
    assert any(row["weight"] for group in retries for row in group)
