"""Other ways to lay a run out, through main_ppo: two nodes, servers of their own, FSDP1 and LoRA."""

import dataclasses
import os
import re
import shutil
import socket
import sys

import pytest

from support import tiny
from support.launcher import SUPPORT
from support.oracle import PLAIN_SGD, Method, token_entropy, tokens_in
from verl_brorl.run_log import read_history

pytestmark = [pytest.mark.e2e, pytest.mark.slow]


def test_two_nodes_with_different_working_folders_train_save_and_resume(launch, tmp_path):
    shutil.copytree(launch.inputs, tmp_path / "inputs")
    on_cluster = dataclasses.replace(launch, wrapper=(sys.executable, str(SUPPORT / "two_nodes.py")))
    flags = (
        *PLAIN_SGD,
        *(f"actor_rollout_ref.actor.{flag}" for flag in ("use_kl_loss=true", "kl_loss_type=k2", "kl_loss_coef=0.5")),
        "brorl.reference_reset_every=1",
        "trainer.nnodes=2",
        "~hydra.callbacks.cpu_preflight",
        "ray_kwargs.ray_init.num_cpus=null",
        "ray_kwargs.ray_init.num_gpus=null",
        "actor_rollout_ref.rollout.agent.num_workers=2",
        "actor_rollout_ref.model.path=inputs/model",
        "data.train_files=[inputs/train.parquet]",
        "data.val_files=inputs/val.parquet",
        "trainer.default_local_dir=.",
        "trainer.rollout_data_dir=train",
    )
    assert sorted(on_cluster(tmp_path, "rl_plus", *flags).metrics) == [1, 2]
    flags += ("trainer.resume_mode=resume_path", "trainer.resume_from_path=global_step_2")  # as a setting changes
    run = on_cluster(tmp_path, "rl_plus", *flags, "brorl.reference_reset_every=9", "trainer.total_training_steps=3")
    assert sorted(run.metrics) == [3]
    assert Method(kl=0.5).error(run, 3, mini_batches=2, reference_step=1) < 1e-4
    assert not list(tmp_path.glob("*_node/*"))
    assert "is not shared" not in run.log


@pytest.mark.parametrize("strategy", ["fsdp", "fsdp2"])
def test_separate_async_without_hybrid_replicas_equals_plain_torch(launch, tmp_path, strategy):
    """The second update of a step swaps in the first one's weights for the old log-probabilities, and back."""
    run = launch(
        tmp_path,
        "rl_plus",
        *PLAIN_SGD,
        f"actor_rollout_ref.actor.strategy={strategy}",
        "trainer.n_gpus_per_node=2",
        "brorl.mode=separate_async",
        "trainer.v1.separate_async.parameter_sync_step=2",
        "actor_rollout_ref.hybrid_engine=false",
        "actor_rollout_ref.rollout.nnodes=1",
        "actor_rollout_ref.rollout.n_gpus_per_node=1",
    )
    assert [Method().error(run, step, mini_batches=2) for step in (1, 2)] == pytest.approx([0, 0], abs=1e-4)
    logged = read_history(tmp_path).steps[2]
    assert logged.trained_tokens == dict.fromkeys(["old_log_probs", "update"], tokens_in(run.rows(2)))
    assert logged.token_entropy == pytest.approx(token_entropy(run, 2), rel=1e-5)
    assert logged.token_entropy > 2 * logged.entropy  # which is on the scale of this recipe's loss


@pytest.mark.parametrize(("strategy", "shares"), [("fsdp", False), ("fsdp2", False), ("fsdp", True), ("fsdp2", True)])
def test_lora_reaches_the_server_and_the_base_model_is_the_reference(launch, tmp_path, strategy, shares):
    run = launch(
        tmp_path,
        "brorl_plus",
        f"actor_rollout_ref.actor.strategy={strategy}",
        "actor_rollout_ref.model.lora_rank=4",
        f"actor_rollout_ref.model.enable_gradient_checkpointing={shares}",
        f"brorl.share_prompts={shares}",
        "brorl.reference_reset_every=null",
        "actor_rollout_ref.actor.ppo_mini_batch_size=4",
        "actor_rollout_ref.actor.optim.lr=1e-2",
        "trainer.total_training_steps=3",
    )
    assert [metrics["actor/kl_loss"] > 1e-5 for metrics in run.metrics.values()] == [False, True, True]
    assert bool(re.search("passed its check.* the gradient by [1-9]", run.log)) == shares
    assert all(metrics["training/rollout_probs_diff_max"] < 1e-5 for metrics in run.metrics.values())


@pytest.mark.usefixtures("bubblewrap")
def test_a_node_without_a_working_sandbox_is_named_before_any_model_loads(launch, tmp_path):
    # The nodes are one machine, so this bwrap tells them apart by the working folder of its caller.
    (bwrap := tmp_path / "bwrap").write_text(
        f'#!/bin/sh\n[ /proc/$PPID/cwd -ef {tmp_path}/second_node ] || exec {shutil.which("bwrap")} "$@"\n'
    )
    bwrap.chmod(0o755)
    on_cluster = dataclasses.replace(
        launch,
        wrapper=(sys.executable, str(SUPPORT / "two_nodes.py")),
        env={"PATH": f"{tmp_path}:{os.environ['PATH']}"},
    )
    code = tiny.problem(0, "programs", reward_model={"ground_truth": '{"inputs": [""], "outputs": ["1"]}'})
    run = on_cluster(
        tmp_path,
        "grpo",
        "trainer.nnodes=2",
        "~hydra.callbacks.cpu_preflight",
        "ray_kwargs.ray_init.num_cpus=null",
        "ray_kwargs.ray_init.num_gpus=null",
        "reward.custom_reward_function.path=pkg://verl_brorl.rewards",
        f"data.val_files={tiny.save_rows(tmp_path / 'val.parquet', [tiny.problem(0, 'programs'), code])}",
        fails=True,
    )
    node = re.escape(socket.gethostname())
    assert re.search(rf"programs cannot be scored: on 1 of 2 nodes, {node} \(127.0.0.1\): .*apt install", run.log)
