"""The time of `verl-brorl report` on long logs, with Python's start. The target is 100,000 steps in 30 s."""

import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from verl_brorl.run_log import FILE_NAME, Gaps, ProblemCount, RunLog

PROBLEMS = 100
# Runs, steps in each, steps between validations, and steps between resumes.
CASES = {
    "one run": (1, 100_000, 1000, 10**9),
    "a validation every 10 steps": (1, 100_000, 10, 10**9),
    "a resume and a val_only launch every 10 steps": (1, 100_000, 1000, 10),
    "a tenth as long": (1, 10_000, 10, 10),
    "two groups of three": (6, 100_000, 1000, 10**9),
}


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


def measure(folder, runs, *shape):
    folders = [folder / str(number) for number in range(runs)]
    for each in folders:
        write_log(each, *shape)
    arguments = folders if runs == 1 else ["--group", "a", *folders[:3], "--group", "b", *folders[3:]]
    command = [Path(sys.executable).with_name("verl-brorl"), "report", *arguments, "--out", folder / "page.html"]
    start, used = time.perf_counter(), resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    seconds, cpu = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime - used
    logs, page = sum((each / FILE_NAME).stat().st_size for each in folders), (folder / "page.html").stat().st_size
    return f"{seconds:.1f} s, {cpu:.1f} s of CPU, from {logs / 1e6:.0f} MB of logs to a page of {page / 1e6:.1f} MB"


if __name__ == "__main__":
    for name, case in CASES.items():
        with tempfile.TemporaryDirectory() as place:
            print(f"{name}: {measure(Path(place), *case)}", flush=True)
