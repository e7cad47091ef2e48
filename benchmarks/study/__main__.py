"""Trains each method and control from one tiny model. benchmarks/README.md gives the method and the results."""

import argparse
import functools
import multiprocessing
import os
import sys
from pathlib import Path

from benchmarks.study import runs, summary, trainer_runs
from benchmarks.study.arms import STUDIES


def _arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.study", description=__doc__)
    parts = [*STUDIES, "main_ppo"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts, help="default: all")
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
        runs.save(out, curves := curves | {run: curve})
    return curves


def main():
    args = _arguments()
    out = args.out.absolute()
    runs.prepare_process()
    for task in {study.task for study in STUDIES.values()}:
        if not (out / task.name / "model.safetensors").exists():
            task.pretrain(out / task.name)
    if "stalled" in args.parts and not (out / runs.STALLED / "model.safetensors").exists():
        runs.save_stalled_model(out, STUDIES["stalled"].task)
    if names := [name for name in args.parts if name in STUDIES]:
        with multiprocessing.get_context("spawn").Pool(args.processes, runs.prepare_process) as pool:
            curves = _train_missing(pool, out, [run for name in names for run in runs.tuning_runs(name)])
            _train_missing(pool, out, [run for name in names for run in runs.reported_runs(curves, name)])
    if "main_ppo" in args.parts:
        trainer_runs.train_missing(out)
    print(summary.write(out))


if __name__ == "__main__":
    main()
