"""Prompts that take the adaptive recipe down each of its paths, and what every such run must show."""

import numpy as np
import pytest

from support import tiny
from support.oracle import Method

N, TRAIN_ROWS = 4, 2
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
    "brorl.grow.max_n=96",
    "brorl.grow.factor=4",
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
    "rescued": ("later", None),  # tests/support/reward.py fails its first round, and passes one rollout of the second
    "ordinary": ("3", None),
}
MIXED = ["always right", "hopeless", "taught", "rescued", "ordinary", "ordinary", "taught", "rescued"]
BARREN = ["always right", "hopeless"] * 4


def save_steps(path, *steps):
    rows = [
        tiny.problem(number, reward_model={"ground_truth": KINDS[kind][0], "style": "rule"}, target=KINDS[kind][1])
        for number, kind in enumerate(kind for kinds in steps for kind in kinds)
    ]
    return f"data.train_files={tiny.save_rows(path, rows)}"


def assert_mixed_step(run, step):
    """The step's prompts were MIXED."""
    metrics, groups = run.metrics[step], run.groups(step)
    cap, (right, hopeless, taught, rescued) = int(metrics["brorl/grow/cap"]), groups[:4]
    assert [len(group) for group in groups[:4]] == [N, cap, N + 1, min(cap, 4 * N)]
    assert [row["is_expert"] for row in taught] == [False] * N + [True]
    assert [row["weight"] for row in right + hopeless] == [0] * (N + cap)
    assert sum(row["correct"] for row in rescued) == 1
    accuracy = np.mean([row["correct"] for group in groups for row in group[:N]])
    for name in ("brorl/rollout/accuracy", "brorl/reward/acc", "critic/score/mean"):
        assert metrics[name] == pytest.approx(accuracy)
    assert metrics["brorl/grow/extra_share"] == pytest.approx((len(run.rows(step)) - 2) / (8 * N) - 1)
    assert metrics["brorl/grow/rescued"] >= 2 / 8
    assert metrics["brorl/trained/row_share"] == pytest.approx(np.mean([row["weight"] > 0 for row in run.rows(step)]))
    assert (metrics["brorl/expert/used"], metrics["brorl/expert/exploration_weight"]) == (2, 1)
