"""Runs in which one process gets a signal, from the agent loop `signals` in extensions.py."""

import dataclasses
import time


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
