"""A long run that is killed and resumed at random moments. benchmarks/README.md gives the method and the result.

python benchmarks/soak.py [--steps 200] [--kills 3] [--seed 0] [FLAG ...]
"""

import argparse
import math
import random
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from statistics import median

import psutil

sys.path.append(str(Path(__file__).absolute().parents[1] / "tests"))

from support import launcher, tiny
from verl_brorl.local_ray import forked_python
from verl_brorl.run_log import read_history

VALIDATE_EVERY, SAVE_EVERY = 10, 5
WARM_UP_STEPS, WINDOW_STEPS = 20, 10
FLAGS = (
    "actor_rollout_ref.model.external_lib=verl_brorl.cpu.engine",
    "actor_rollout_ref.actor.ppo_mini_batch_size=2",
    "actor_rollout_ref.rollout.val_kwargs.n=2",
    "brorl.reference_reset_every=7",
    "trainer.rollout_data_dir=null",
    "trainer.max_actor_ckpt_to_keep=1",
    f"trainer.save_freq={SAVE_EVERY}",
    f"trainer.test_freq={VALIDATE_EVERY}",
    "trainer.total_epochs=1000",
)


class Observer:
    """Measures every process of one launch after each of its steps, and says when to kill it."""

    def __init__(self, kill_after_step, delay_s):
        self.kill_after_step, self.delay_s, self.kill_at = kill_after_step, delay_s, math.inf
        self.samples, self.steps, self._size = defaultdict(list), [], 0

    def __call__(self, run):
        file = run.folder / "metrics.jsonl"
        if file.exists() and file.stat().st_size > self._size:
            self._size = file.stat().st_size
            self.steps = [step for step, metrics in run.metrics.items() if "timing_s/step" in metrics]
            if len(self.steps) > WARM_UP_STEPS:
                self._measure()
            if self.steps and self.steps[-1] >= self.kill_after_step:
                self.kill_at = min(self.kill_at, time.monotonic() + self.delay_s)
        return time.monotonic() >= self.kill_at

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


def soak(launch, folder, steps, kills, rng, flags):
    for kill_after_step in [*sorted(rng.sample(range(1, steps - SAVE_EVERY), kills)), None]:
        observer = Observer(kill_after_step or math.inf, delay_s=rng.uniform(0, 2))
        hook = {"kill_when": observer} if kill_after_step else {"watch": observer}
        launch(folder, "brorl_plus", *FLAGS, f"trainer.total_training_steps={steps}", *flags, **hook)
        print(f"steps {observer.steps[0]} to {observer.steps[-1]}{', then killed' if kill_after_step else ''}")
        for name, figures in sorted(observer.growth()):
            memory, threads, files = (f"{a:5.0f} {b - a:+5.1f} {c - b:+5.1f}" for a, b, c in figures)
            if name.startswith(("ray", "gcs")):
                print(f"  {name:31} MiB {memory}   threads {threads}   descriptors {files}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"--steps": 200, "--kills": 3, "--seed": 0}.items():
        parser.add_argument(name, type=int, default=default)
    parser.add_argument("flags", nargs="*", help="for main_ppo")
    options = parser.parse_args()
    print("Each figure is followed by its change in the first and in the second half of the remaining steps.")
    launcher.TIME_LIMIT_S += 10 * options.steps
    with tempfile.TemporaryDirectory(dir="/tmp") as name, forked_python(folder := Path(name)) as python:
        launch, run = launcher.Launcher(python, tiny.save_inputs(folder)), folder / "run"
        soak(launch, run, options.steps, options.kills, random.Random(options.seed), options.flags)
        history, checkpoints = read_history(run), [path.name for path in run.glob("global_step_*")]
    steps = range(1, options.steps + 1)
    missing = [f"step {step}" for step in steps if step not in history.steps]
    missing += [
        f"validation {step}" for step in steps if step % VALIDATE_EVERY == 0 and step not in history.validations
    ]
    print(f"The run log lacks {', '.join(missing) or 'nothing'}. Checkpoints: {', '.join(checkpoints)}")
    sys.exit(bool(missing) or len(checkpoints) != 1)


if __name__ == "__main__":
    main()
