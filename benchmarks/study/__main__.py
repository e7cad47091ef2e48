"""Trains each method and control on each task. benchmarks/README.md gives the method and the results."""

import argparse
import functools
import multiprocessing
import os
import sys
from pathlib import Path

from benchmarks.study import runs, summary, trainer_runs, verdict
from benchmarks.study.arms import ARMS, STUDIES


def _arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.study", description=__doc__)
    parts = [*STUDIES, "main_ppo"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts, help="default: all")
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=ARMS, metavar="ARM", help="default: all")
    parser.add_argument("--processes", type=int, default=os.cpu_count(), help="default: %(default)s")
    parser.add_argument(
        "--out",
        type=Path,
        default=summary.PUBLISHED,
        help="the folder of the first models and the scores. Runs found there are skipped (default: the published one)",
    )
    return parser.parse_args()


def _train_missing(pool, out, wanted):
    curves = runs.load(out)
    missing = [run for run in wanted if run not in curves]
    for run, curve in pool.imap_unordered(functools.partial(runs.train, out), missing):
        print(*run, curve.points[-1], file=sys.stderr)
        runs.save(out, curves := runs.load(out) | {run: curve})  # another command may have added some
    return curves


def _arms_of(name, curves):
    if name != "puzzles":
        return STUDIES[name].arms
    if not verdict.is_ready(curves):
        print("The best candidate can run on the pretrained model only after the three tiny tasks.", file=sys.stderr)
        return verdict.CONTROL, verdict.TODAY
    return verdict.CONTROL, verdict.TODAY, verdict.best_candidate(curves)


def main():
    args = _arguments()
    out = args.out.absolute()
    runs.prepare_process()
    names = [name for name in STUDIES if name in args.parts]
    for task in {STUDIES[name].task for name in names} | {check.task for check in trainer_runs.CHECKS}:
        if not (out / task.name / "model.safetensors").exists():
            task.pretrain(out / task.name)
    if "stalled" in args.parts and not (out / runs.STALLED / "model.safetensors").exists():
        runs.save_stalled_model(out, STUDIES["stalled"].task)
    with multiprocessing.get_context("spawn").Pool(args.processes, runs.prepare_process) as pool:
        for name in names:
            arms = [arm for arm in _arms_of(name, runs.load(out)) if arm in args.arms]
            curves = _train_missing(pool, out, runs.tuning_runs(name, arms))
            _train_missing(pool, out, runs.reported_runs(curves, name, arms))
    if "main_ppo" in args.parts:
        trainer_runs.train_missing(out)
    print(summary.write(out))


if __name__ == "__main__":
    main()
