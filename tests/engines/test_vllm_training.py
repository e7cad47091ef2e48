"""The recipes through main_ppo, with the real vLLM and with FSDP1, verl's default."""

import dataclasses
import re
import signal

import pytest

from support import adaptive, remembering
from support.engines import FSDP1_ON_TWO_RANKS, NO_CPU_PREFLIGHT, VLLM
from support.launcher import read_lines
from support.oracle import PLAIN_SGD, Method
from support.signals import signal_when, stopped_by

pytestmark = pytest.mark.e2e

ONE_UPDATE = "actor_rollout_ref.actor.ppo_mini_batch_size=4"
STRONG_KL = ("use_kl_loss=true", "kl_loss_type=k2", "kl_loss_coef=0.5")


def train_and_resume(launch, folder, recipe, *flags):
    """The reference takes the weights of step 2. Step 4 runs after a resume, so it needs the saved ones."""
    flags = (NO_CPU_PREFLIGHT, *VLLM, *FSDP1_ON_TWO_RANKS, ONE_UPDATE, "brorl.reference_reset_every=2", *flags)
    metrics = launch(folder, recipe, *flags, "trainer.total_training_steps=3").metrics
    run = launch(folder, recipe, *flags, "trainer.total_training_steps=4", "trainer.test_freq=4")
    assert (sorted(metrics), sorted(run.metrics)) == ([1, 2, 3], [4])
    assert run.log.count("Resuming after step 3") == 1  # vLLM silences the root logger
    metrics |= run.metrics
    assert [metrics[step]["actor/kl_loss"] > 1e-9 for step in (1, 2, 3, 4)] == [False, True, False, True]
    assert all(values["training/rollout_probs_diff_max"] < 1e-4 for values in metrics.values())
    assert all(values["brorl/lost/share"] == 0 for values in metrics.values())
    return run, metrics


def test_rl_plus_across_a_reset_and_a_resume(launch, tmp_path):
    flags = (f"actor_rollout_ref.actor.{flag}" for flag in STRONG_KL)
    run, _ = train_and_resume(launch, tmp_path, "rl_plus", *PLAIN_SGD, *flags)
    method = Method(kl=0.5)
    for step, reference_step in ((1, 0), (2, 0), (3, 2), (4, 2)):
        assert method.error(run, step, reference_step=reference_step) < 1e-4
    assert method.error(run, 4, reference_step=0) > 1e-3
    assert method.error(run, 4, reference_step=3) > 1e-3


@pytest.mark.slow
def test_brorl_across_a_reset_and_a_resume(launch, tmp_path):
    flags = ("actor_rollout_ref.rollout.n=4", "actor_rollout_ref.actor.optim.lr=1e-3", "trainer.save_freq=3")
    run, metrics = train_and_resume(launch, tmp_path, "brorl", *flags)
    for step in metrics:
        assert [0 < sum(row["correct"] for row in group) < 4 for group in run.groups(step)] == [True] * 4
    assert sum(values["brorl/sampling/started"] for values in metrics.values()) > 4 * 4
    assert "val-core/single/acc/pass@16" in metrics[4]


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["colocate_async", "separate_async"])
def test_async_mode(launch, tmp_path, mode):
    flags = [f"brorl.mode={mode}", "trainer.total_training_steps=3", "trainer.test_freq=3"]
    flags += ["actor_rollout_ref.rollout.nnodes=1"] * (mode == "separate_async")
    run = launch(tmp_path, "brorl_plus", NO_CPU_PREFLIGHT, *VLLM, "actor_rollout_ref.actor.strategy=fsdp", *flags)
    for step in (1, 2, 3):
        assert [sum(row["is_expert"] for row in group) for group in run.groups(step)] == [1] * 4
        assert run.metrics[step]["brorl/expert/loss"] < 0 < run.metrics[step]["actor/grad_norm"]
        assert run.metrics[step]["brorl/lost/share"] == 0
        assert run.metrics[step]["training/rollout_probs_diff_max"] < 1e-2
    assert "val-core/single/acc/pass@16" in run.metrics[3]


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["sync", "colocate_async", "separate_async"])
def test_growth(launch, tmp_path, mode):
    flags = [*PLAIN_SGD, *adaptive.FLAGS, ONE_UPDATE, f"actor_rollout_ref.actor.optim.lr={adaptive.METHOD.rate}"]
    flags += [adaptive.save_steps(tmp_path / "train.parquet", *[adaptive.MIXED] * 9), f"brorl.mode={mode}"]
    flags += [] if mode == "sync" else ["trainer.total_training_steps=5", "brorl.grow.max_n=16"]
    flags += ["actor_rollout_ref.rollout.nnodes=1"] * (mode == "separate_async")
    run = launch(tmp_path, "adaptive", NO_CPU_PREFLIGHT, *VLLM, *flags)
    assert all(metrics["brorl/lost/share"] == 0 < metrics["actor/grad_norm"] for metrics in run.metrics.values())
    if mode == "sync":
        adaptive.assert_growth(run, 2)
        assert adaptive.METHOD.error(run, 2, mini_batches=2, n=adaptive.N) < 1e-4
    else:
        adaptive.assert_growth_in_an_async_mode(run, run.metrics)


@pytest.mark.slow
def test_a_killed_engine_stops_the_run_although_its_server_lives(launch, tmp_path):
    error, seconds = stopped_by(launch, tmp_path, "SIGKILL engine", NO_CPU_PREFLIGHT, *VLLM)
    assert re.search(r"rollout server \S+ died", error)
    assert seconds < 60


@pytest.mark.slow
def test_an_abort_reaches_the_engine_through_ray(launch, tmp_path):
    """A token takes at least 0.1 s, and the request for 200 is cancelled after a second."""
    launch = dataclasses.replace(launch, env=launch.env | {"CPU_VLLM_STEP_DELAY": "0.1"})
    flags = ("actor_rollout_ref.rollout.agent.default_agent_loop=cancels", "trainer.total_training_steps=1")
    launch(tmp_path, "grpo", NO_CPU_PREFLIGHT, *VLLM, *flags)
    (answer,) = read_lines(tmp_path / "server.jsonl")
    assert answer["stop_reason"] == "aborted"
    assert 0 < answer["tokens"] < 16


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["sync", "colocate_async", "separate_async"])
@pytest.mark.parametrize("use", ["whole", "prefix"])
def test_own_successes_and_prefixes(launch, tmp_path, mode, use):
    flags = (*remembering.flags(tmp_path, mode), *(remembering.PREFIX if use == "prefix" else remembering.OWN))
    run = launch(tmp_path, "adaptive", NO_CPU_PREFLIGHT, *VLLM, *flags)
    (remembering.assert_prefixes if use == "prefix" else remembering.assert_own_successes)(run)
    assert sum(metrics.get("actor/grad_norm", 0) > 0 for metrics in run.metrics.values()) >= 2
    if mode == "sync":
        method = adaptive.METHOD if use == "prefix" else remembering.with_sampled_probabilities(run)
        assert remembering.largest_error(run, method) < 1e-4
        assert all(metrics.get("training/rollout_probs_diff_max", 0) < 1e-4 for metrics in run.metrics.values())


@pytest.mark.slow
def test_sigterm_saves_a_run_whose_engine_is_generating(launch, tmp_path):
    slow = ("actor_rollout_ref.rollout.n=128", "brorl.rollout.max_in_flight=2", "trainer.total_training_steps=9")
    watch = signal_when(lambda run: 1 in run.metrics, signal.SIGTERM)
    run = launch(tmp_path, "grpo", NO_CPU_PREFLIGHT, *VLLM, *slow, fails=True, watch=watch)
    assert (run.status, list(run.metrics)) == (75, [1])
    assert (tmp_path / "global_step_1/brorl_manifest.json").exists()
