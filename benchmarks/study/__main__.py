"""Trains each method and control on each task. benchmarks/README.md gives the method and the results."""

import argparse
import multiprocessing
import os
import sys
from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, wait
from pathlib import Path

from benchmarks.study import runs, summary, trainer_runs, verdict
from benchmarks.study.arms import ARMS, ONE_FLAG, STUDIES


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


def _missing_runs(args):
    """Those that can be named by now, each with the cost that it must reach."""
    curves = runs.load(args.out)
    wanted = verdict.wanted_runs(curves)
    for name, study in STUDIES.items():
        for arm in () if name in ONE_FLAG else study.arms:
            found = runs.tuning_runs(name, [arm]) + runs.runs_of(curves, name, arm, study.seeds)
            wanted |= dict.fromkeys(found, study.budget)
    chosen = {run: cost for run, cost in wanted.items() if run.study in args.parts and run.arm in args.arms}
    return [(run, cost) for run, cost in chosen.items() if not runs.finished(curves, [run], cost)]


def _train_missing(args):
    """Whenever a run has ended, the earliest missing one starts, since each stage names the runs of the next."""
    context, running = multiprocessing.get_context("spawn"), {}
    with ProcessPoolExecutor(args.processes, context, runs.prepare_process) as pool:
        while True:
            missing = [(run, cost) for run, cost in _missing_runs(args) if run not in running.values()]
            for run, cost in missing[: args.processes - len(running)]:
                running[pool.submit(runs.train, args.out, run, cost)] = run
            if not running:
                return
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                run, curve = running.pop(future), future.result()
                print(*run, curve.points[-1], file=sys.stderr)
                runs.save(args.out, runs.load(args.out) | {run: curve})  # another command may have added some


def main():
    args = _arguments()
    out = args.out = args.out.absolute()
    runs.prepare_process()
    tasks = {study.task for name, study in STUDIES.items() if name in args.parts}
    for task in tasks | {check.task for check in trainer_runs.CHECKS}:
        if not (out / task.first_model / "model.safetensors").exists():
            task.pretrain(out / task.first_model)
    if "stalled" in args.parts and not (out / runs.STALLED / "model.safetensors").exists():
        runs.save_stalled_model(out, STUDIES["stalled"].task)
    _train_missing(args)
    if "main_ppo" in args.parts:
        trainer_runs.train_missing(out)
    print(summary.write(out))


if __name__ == "__main__":
    main()
