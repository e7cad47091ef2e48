"""The time of `verl-brorl report`, with Python's start, and how often its verdict is right.

The targets are 100,000 steps in 30 s, and a million dumped rows in a minute and 1 GB. At most about 5% of the pairs of
equal methods may be called different. Arguments choose among the parts: logs, problems, dumps and verdicts.
"""

import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from verl_brorl.files.records import ProblemName, append_names
from verl_brorl.record.table import VISIT, problem_ids
from verl_brorl.run_log import FILE_NAME, Gaps, ProblemCount, RunLog, visit_columns

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.simulated import Trial, dump

PROBLEMS = 100
# Runs, steps in each, steps between validations, and steps between resumes.
CASES = {
    "one run": (1, 100_000, 1000, 10**9),
    "a validation every 10 steps": (1, 100_000, 10, 10**9),
    "a resume and a val_only launch every 10 steps": (1, 100_000, 1000, 10),
    "a tenth as long": (1, 10_000, 10, 10),
    "two groups of three": (6, 100_000, 1000, 10**9),
}
TRIALS = [
    Trial(),
    Trial(samples=1),
    Trial(validations=2),
    Trial(seeds=1, samples=1),
    Trial(seeds=1, seed_spread=0),
    Trial(seeds=1),
    Trial(seeds=1, problems=500),
    Trial(gap=0.35),
    Trial(gap=0.7),
    Trial(gap=0.7, validations=2),
    Trial(gap=0.7, seeds=1),
]


def write_log(folder, steps, validate_every, resume_every):
    rng, log = random.Random(folder.name), RunLog(folder, 0)
    sampling = {"temperature": 1.0, "top_p": 1.0, "top_k": -1, "max_tokens": 4096}
    for step in range(1, steps + 1):
        passes = dict.fromkeys(("old_log_probs", "reference", "update"), rng.randrange(10**6))
        figures = {name: rng.random() for name in ("seconds", "accuracy", "entropy", "token_entropy")}
        groups = {"all_wrong": 0.25, "mixed": 0.5, "all_right": 0.25}
        log.record_step(step, generated_tokens=10**5, rollouts=64, trained_tokens=passes, groups=groups, **figures)
        if step % validate_every == 0:
            counts = [ProblemCount(f"set {n % 2}", f"{n:016x}", 16, rng.randrange(17)) for n in range(PROBLEMS)]
            log.record_validation(step, counts, sampling=sampling, gaps={"set 0": Gaps(timeouts=rng.random() < 0.01)})
        if step % resume_every == 0:
            RunLog(folder, step, val_only=True)
            log = RunLog(folder, step)


def write_visits(folder, problems, epochs=3, batch=1000):
    """Each problem has a text of 200 characters."""
    rng, log = np.random.default_rng(0), RunLog(folder, 0)
    ids, rates = rng.integers(2**63, size=problems), rng.beta(0.4, 0.6, problems)
    order = np.concatenate([rng.permutation(problems) for _ in range(epochs)]).reshape(-1, batch)
    for step, drawn in enumerate(order, 1):
        visits = np.zeros(batch, VISIT)
        visits["problem"], visits["samples"], visits["right"] = ids[drawn], 8, rng.binomial(8, rates[drawn])
        figures = {"seconds": 1, "generated_tokens": 10**5, "rollouts": 8 * batch}
        log.record_step(step, accuracy=visits["right"].mean() / 8, visits=visit_columns(visits), **figures)
        if step * batch <= problems:
            named = zip(problem_ids(visits), drawn.tolist(), strict=True)
            append_names(folder, (ProblemName("train", each, "set", index, "word " * 40) for each, index in named))


def measure_problems(folder, problems):
    write_visits(folder, problems)
    for flags in [], ["--prompts", folder / "prompts.csv"]:
        yield f"{problems:,} problems{', with --prompts' * bool(flags)}: {timed([folder, *flags], folder)}"


def timed(arguments, folder):
    command = [Path(sys.executable).with_name("verl-brorl"), "report", *arguments, "--out", folder / "page.html"]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        _, status, used = os.wait4(process.pid, 0)
    assert status == 0
    return f"{time.perf_counter() - start:.1f} s, {used.ru_utime:.1f} s of CPU, {used.ru_maxrss / 1e3:.0f} MB of memory"


def measure(folder, runs, *shape):
    folders = [folder / str(number) for number in range(runs)]
    for each in folders:
        write_log(each, *shape)
    arguments = folders if runs == 1 else ["--group", "a", *folders[:3], "--group", "b", *folders[3:]]
    figures = timed(arguments, folder)
    logs, page = sum((each / FILE_NAME).stat().st_size for each in folders), (folder / "page.html").stat().st_size
    return f"{figures}, from {logs / 1e6:.0f} MB of logs to a page of {page / 1e6:.1f} MB"


def logs():
    for name, case in CASES.items():
        with tempfile.TemporaryDirectory() as place:
            yield f"{name}: {measure(Path(place), *case)}"


def problems():
    for count in 100_000, 1_000_000:
        with tempfile.TemporaryDirectory() as place:
            yield from measure_problems(Path(place), count)


def dumps(steps=500, batch=250, n=8):
    """Each group has a new prompt of 300 characters, and a response has 2,000."""
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as place:
        for step in range(1, steps + 1):
            scores = (rng.random((batch, n)) < rng.beta(0.4, 0.6, (batch, 1))).astype(float).tolist()
            groups = {f"{step} {number} {'word ' * 60}": each for number, each in enumerate(scores)}
            dump(place, step, groups, output="word word\n" * 200)
        size = sum(file.stat().st_size for file in Path(place).iterdir())
        yield f"{steps * batch * n:,} dumped rows in {size / 1e9:.1f} GB: {timed([place], Path(place))}"


def verdicts(pairs=1000):
    for trial in TRIALS:
        found, gap = trial.outcomes(pairs)
        shares = ", ".join(f"{name} {found.count(name) / pairs:.1%}" for name in sorted(set(found)))
        yield f"{trial}, a true gap of {100 * gap:.1f} points: {shares}"


if __name__ == "__main__":
    parts = {part.__name__: part for part in (logs, problems, dumps, verdicts)}
    for name in sys.argv[1:] or parts:
        for line in parts[name]():
            print(line, flush=True)
