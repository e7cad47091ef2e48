"""A process that dies or falls silent stops the run soon, with its name and how to resume."""

import re

import pytest

from support.signals import stopped_by

pytestmark = pytest.mark.e2e
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("target", "name", "mode"),
    [
        ("Controller", "TransferQueueController", "sync"),
        pytest.param("StorageUnit", r"TransferQueueStorageUnit#0", "sync", marks=slow),
        pytest.param("balancer", "the load balancer", "sync", marks=slow),
        pytest.param("server", r"rollout server \S+", "sync", marks=slow),
        pytest.param("WorkerDict", "the model worker of rank 0", "sync", marks=slow),
        pytest.param("Controller", "TransferQueueController", "colocate_async", marks=slow),
        pytest.param("server", r"rollout server \S+", "separate_async", marks=slow),
    ],
)
def test_a_killed_process_stops_the_run_within_a_minute(launch, tmp_path, target, name, mode):
    flags = [f"brorl.mode={mode}"]
    if mode == "separate_async":
        flags += ["actor_rollout_ref.rollout.nnodes=1", "actor_rollout_ref.rollout.n_gpus_per_node=1"]
        flags += ["trainer.v1.separate_async.parameter_sync_step=2"]
    error, seconds = stopped_by(launch, tmp_path, f"SIGKILL {target}", *flags)
    assert re.search(f"{name} died", error)
    assert seconds < 60


@slow
@pytest.mark.parametrize(("target", "name"), [("server", r"rollout server \S+"), ("Controller", "QueueController")])
def test_a_silent_process_stops_the_run(launch, tmp_path, target, name):
    error, seconds = stopped_by(launch, tmp_path, f"SIGSTOP {target}", "brorl.rollout.silence_timeout_s=15")
    assert re.search(f"{name} does not answer", error)
    assert "brorl.rollout.silence_timeout_s=15" in error
    assert 15 < seconds < 75


@slow
def test_a_broken_replica_is_rested_and_costs_no_row(launch, tmp_path):
    run = launch(tmp_path, "grpo", "actor_rollout_ref.rollout.name=one_broken", "trainer.n_gpus_per_node=2")
    assert [(step["brorl/lost/share"], step["brorl/rollout/rested_replicas"]) for step in run.metrics.values()] == [
        (0, 1)
    ] * 2
    assert run.metrics[2]["brorl/rollout/retries"] <= 2 < run.metrics[1]["brorl/rollout/retries"]
    assert re.search(r"Rollout server \S+ keeps failing.*the test server is broken", run.log)
