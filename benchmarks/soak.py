"""A long run of one command on a cluster that fails it. benchmarks/README.md gives the method and the result.

python benchmarks/soak.py [--steps 200] [--seed 0] [FLAG ...]
"""

import argparse
import dataclasses
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from statistics import median

import numpy as np
import psutil

sys.path.append(str(Path(__file__).absolute().parents[1] / "tests"))

from support import launcher, tiny
from support.signals import launching_process
from verl_brorl.files.records import load_record
from verl_brorl.files.visits import Visits
from verl_brorl.local_ray import forked_python
from verl_brorl.run_log import read_history

VALIDATE_EVERY, SAVE_EVERY, CLOCK_S = 10, 25, 15
FAULTS = ("SIGTERM", "SIGKILL", "SIGKILL during a save", "a deleted checkpoint")
WARM_UP_STEPS, WINDOW_STEPS = 20, 10
FLAGS = (
    "actor_rollout_ref.model.path=${oc.env:SCRATCH}/model",
    "actor_rollout_ref.model.external_lib=verl_brorl.cpu.engine",
    "actor_rollout_ref.actor.ppo_mini_batch_size=2",
    "actor_rollout_ref.rollout.val_kwargs.n=2",
    "brorl.reference_reset_every=7",
    "trainer.rollout_data_dir=null",
    "trainer.max_actor_ckpt_to_keep=2",
    f"brorl.save_every_min={CLOCK_S / 60}",
    f"trainer.save_freq={SAVE_EVERY}",
    f"trainer.test_freq={VALIDATE_EVERY}",
    "trainer.total_epochs=1000",
)


class Observer:
    """Measures every process of one launch after each of its steps, and causes its fault."""

    def __init__(self, fault, after_step):
        self.fault, self.after_step, self.pipe = fault, after_step, None
        self.samples, self.ended_at, self._size = defaultdict(list), {}, 0
        self._is_signalled = False

    def __call__(self, run):
        """Says whether to kill the launch now."""
        file = run.folder / "metrics.jsonl"
        if file.exists() and file.stat().st_size > self._size:
            self._size = file.stat().st_size
            steps = [step for step, metrics in run.metrics.items() if "timing_s/step" in metrics]
            self.ended_at = dict.fromkeys(steps, time.monotonic()) | self.ended_at
            if len(steps) > WARM_UP_STEPS:
                self._measure()
        if not self.fault or (step := max(self.ended_at, default=0)) < self.after_step:
            return False
        if self.fault == "SIGKILL during a save":
            return self._holds_a_save(run.folder, (step // SAVE_EVERY + 1) * SAVE_EVERY)
        if self.fault != "SIGKILL" and not self._is_signalled:
            launching_process().send_signal(signal.SIGTERM)
            self._is_signalled = True
        return self.fault == "SIGKILL"

    def _holds_a_save(self, folder, step):
        """Opening a pipe blocks, so that step's save stops after the weights and before the position in the data."""
        if not self.pipe:
            self.pipe = folder / f"global_step_{step}/data.pt"
            self.pipe.parent.mkdir()
            os.mkfifo(self.pipe)
        return self.pipe.with_name("actor").joinpath("fsdp_config.json").exists()

    def _measure(self):
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                name = process.name().partition(".")[0]
                figures = process.memory_info().rss / 2**20, process.num_threads(), process.num_fds()
                self.samples[process.pid].append((name, *figures))

    def growth(self):
        """Each process's name, and its figures just after the warm-up, halfway from there, and at the end."""
        for samples in self.samples.values():
            if len(samples) >= 3 * WINDOW_STEPS:
                names, *columns = zip(*samples, strict=True)
                starts = 0, (len(samples) - WINDOW_STEPS) // 2, len(samples) - WINDOW_STEPS
                yield names[-1], [[median(column[start:][:WINDOW_STEPS]) for start in starts] for column in columns]


def soak(launch, folder, steps, rng, flags):
    """Runs the command until it ends, each time with the model in another place. Returns what went wrong."""
    scratch, earlier, problems = launch.inputs, None, []
    for number, fault in enumerate([*FAULTS, None]):
        step = (max(earlier.ended_at) if earlier else 0) + rng.randint(steps // 20, steps // 8)
        (moved := folder.with_name(f"scratch_{number}")).mkdir()
        (scratch / "model").rename(moved / "model")
        scratch, observer = moved, Observer(fault, step)
        hook = {"kill_when": observer} if "KILL" in str(fault) else {"watch": observer, "fails": bool(fault)}
        in_this_job = dataclasses.replace(launch, env={"SCRATCH": str(scratch)})
        run = in_this_job(folder, "brorl_plus", *FLAGS, f"trainer.total_training_steps={steps}", *flags, **hook)
        if earlier:
            problems += report_loss(earlier, resumed_step=min(observer.ended_at) - 1)
        first, last = min(observer.ended_at), max(observer.ended_at)
        print(f"steps {first} to {last}, then {fault or 'the end'}: status {run.status}")
        for name, figures in sorted(observer.growth()):
            memory, threads, files = (f"{a:5.0f} {b - a:+5.1f} {c - b:+5.1f}" for a, b, c in figures)
            if name.startswith(("ray", "gcs")):
                print(f"  {name:31} MiB {memory}   threads {threads}   descriptors {files}")
        if observer.pipe:
            observer.pipe.unlink()
        if fault == "a deleted checkpoint":
            shutil.rmtree(folder / f"global_step_{(folder / 'latest_checkpointed_iteration.txt').read_text()}")
        earlier = observer
    return problems


def report_loss(launch, resumed_step):
    """A signal may cost nothing, a kill one interval of the clock, and a deletion one of `trainer.save_freq`."""
    lost = max(max(launch.ended_at) - resumed_step, 0)
    seconds = max(launch.ended_at.values()) - launch.ended_at.get(resumed_step, min(launch.ended_at.values()))
    print(f"  {launch.fault} has cost {lost} steps, or {seconds if lost else 0:.1f} s")
    is_within = {"SIGTERM": lost == 0, "a deleted checkpoint": lost <= SAVE_EVERY}.get(launch.fault, seconds <= CLOCK_S)
    return [] if is_within else [f"{launch.fault} cost more than an interval"]


def problems_of_the_log(folder, steps):
    """The last checkpoint's record has met each step of its weights once, and the log must add up to the same."""
    history, replayed = read_history(folder), Visits.read(folder).record()
    saved = load_record(folder / f"global_step_{steps}")
    checks = {
        "steps": list(history.steps) == list(range(1, steps + 1)),
        "validations": list(history.validations) == list(range(VALIDATE_EVERY, steps + 1, VALIDATE_EVERY)),
        "visits": all(
            np.array_equal(replayed.rows[name], saved.rows[name]) for name in ("problem", "visits", "recent")
        ),
    }
    return [f"the log has other {name} than the weights" for name, holds in checks.items() if not holds]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"--steps": 200, "--seed": 0}.items():
        parser.add_argument(name, type=int, default=default)
    parser.add_argument("flags", nargs="*", help="for main_ppo")
    options = parser.parse_args()
    print("Each figure is followed by its change in the first and in the second half of the remaining steps.")
    launcher.TIME_LIMIT_S += 10 * options.steps
    with tempfile.TemporaryDirectory(dir="/tmp") as name, forked_python(folder := Path(name)) as python:
        launch, run = launcher.Launcher(python, tiny.save_inputs(folder)), folder / "run"
        problems = soak(launch, run, options.steps, random.Random(options.seed), options.flags)
        problems += problems_of_the_log(run, options.steps)
        print(f"Left: {', '.join(sorted(path.name for path in run.glob('*_[0-9]*')))}")
    print(f"Problems: {'; '.join(problems) or 'none'}")
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
