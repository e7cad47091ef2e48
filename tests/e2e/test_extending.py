"""The estimator, the plan and the choice of docs/contributing.md, trained with from outside the package."""

import dataclasses
import json
import os
import re

import numpy as np
import pytest

from support import tiny
from support.launcher import SUPPORT
from support.manual import ROOT
from support.oracle import PLAIN_SGD, Method

pytestmark = pytest.mark.e2e

MODULES = dict(re.findall(r"(?s)```python\n# (\w+)\.py\n(.*?)```", (ROOT / "docs/contributing.md").read_text()))
NAMES = ("sign", "retry", "halfway")
SEPARATE = ("trainer.v1.separate_async.parameter_sync_step=2", "actor_rollout_ref.actor.ppo_mini_batch_size=8")
SEPARATE += ("actor_rollout_ref.rollout.nnodes=1", "actor_rollout_ref.rollout.n_gpus_per_node=1")


@pytest.mark.parametrize(
    "mode", ["sync", *(pytest.param(mode, marks=pytest.mark.slow) for mode in ("colocate_async", "separate_async"))]
)
def test_a_users_own_estimator_and_plan_train(launch, tmp_path, mode):
    assert {name: len(code.splitlines()) < 25 for name, code in MODULES.items()} == dict.fromkeys(NAMES, True)
    for name, code in MODULES.items():
        (tmp_path / f"{name}.py").write_text(code)
    launch = dataclasses.replace(launch, env={"PYTHONPATH": os.pathsep.join([str(SUPPORT.parent), str(tmp_path)])})
    flags = (*PLAIN_SGD, f"brorl.modules=[{','.join(NAMES)}]", "algorithm.adv_estimator=sign", "brorl.plan=retry")
    rows = [tiny.problem(number) for number in range(16)]
    for row in rows[:2]:  # always right, so that the choice passes over them
        row["reward_model"]["ground_truth"] = ""
    for row in rows[2:9]:  # never right, and so many that an async mode cannot fill two steps without a second round
        row["reward_model"]["ground_truth"] = "1234567"
    flags += ("brorl.choice=halfway", f"data.train_files={tiny.save_rows(tmp_path / 'pool.parquet', rows)}")
    flags += ("trainer.total_epochs=3",)
    flags += (
        "actor_rollout_ref.rollout.n=2",
        "data.train_batch_size=16",
        "actor_rollout_ref.actor.ppo_mini_batch_size=16",
    )
    flags += ("actor_rollout_ref.actor.clip_ratio_c=1e9",)  # the oracle has no dual clip
    flags += (f"brorl.mode={mode}", *SEPARATE * (mode == "separate_async"))
    run = launch(tmp_path, "grpo", *flags)

    groups = run.groups(1) + run.groups(2)
    assert all(len(group) == (2 if any(row["correct"] for row in group[:2]) else 8) for group in groups)
    assert {len(group) for group in groups} == {2, 8}
    method = Method(clip=(0.8, 1.2), reshape=lambda centred: float(np.sign(centred)))
    for step in (1, 2):
        assert method.error(run, step, mini_batches=1 + (mode == "separate_async"), n=2) < 1e-4
    assert "verl's own stages" not in run.log
    assert run.metrics[2]["brorl/sampling/skipped"] > 0 or mode != "sync"

    def retried(step):
        state = json.loads((tmp_path / f"global_step_{step}/brorl.json").read_text())
        return state["sampler"]["plans"]["retry"]["retried"]

    assert retried(2) >= sum(len(group) == 8 for group in groups)
    if mode == "colocate_async":  # one resume is enough, and this one also restores grown groups from the queue
        run = launch(tmp_path, "grpo", *flags, "trainer.total_training_steps=3")
        assert retried(3) >= retried(2) > 0
        assert method.error(run, 3, n=2) < 1e-4
