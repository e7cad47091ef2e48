"""Runs that get a signal: from the agent loop `signals` in extensions.py, or as from a scheduler."""

import dataclasses
import os
import time
from contextlib import suppress

import psutil


def stopped_by(launch, folder, signal, *flags):
    """The run's last error, and the seconds from the signal to its end."""
    launch = dataclasses.replace(launch, env=launch.env | {"TEST_SIGNAL": signal})
    flags += ("actor_rollout_ref.rollout.agent.default_agent_loop=signals", "trainer.total_training_steps=9")
    run = launch(folder, "grpo", *flags, "trainer.save_freq=1", fails=True)
    seconds = time.time() - (folder / "signalled").stat().st_mtime
    error = run.log.rpartition("RuntimeError: ")[2]
    marker = folder / "latest_checkpointed_iteration.txt"
    assert run.log.count("To resume") == marker.exists()
    assert not marker.exists() or f"To resume from {folder}/global_step_{marker.read_text()}" in error
    return error, seconds


def launching_process():
    """The one that a scheduler would signal. A `Launcher` starts only a stub, for which a fork does the work."""
    return next(each for each in psutil.Process().children(recursive=True) if _name(each) == "raylet").parent()


def _name(process):
    with suppress(psutil.Error):
        return process.status() != psutil.STATUS_ZOMBIE and process.name()


def signal_when(condition, number, whole_group=False):
    """For a `Launcher`'s `watch`. It sends the signal once, as soon as the condition holds of the run."""
    sent = []

    def watch(run):
        if not sent and condition(run):
            sent.append((os.killpg if whole_group else os.kill)(launching_process().pid, number))

    return watch
