"""Trains each method and control from one tiny model. docs/results.md gives the method and the results."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import torch
from transformers.utils import logging

from benchmarks.study import arms, summary, task
from verl_brorl.output_files import write_whole

sys.path.append(str(summary.ROOT / "tests"))

from support.launcher import forked_python


def _arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.study", description=__doc__)
    parser.add_argument("--rollouts", type=int, default=summary.BUDGET, help="a run's budget (default: %(default)s)")
    parser.add_argument("--seeds", type=int, default=3, help="how many (default: %(default)s)")
    parser.add_argument(
        "--arms", nargs="+", choices=arms.ARMS, default=arms.DEFAULT_ARMS, help="default: the first six"
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=summary.PUBLISHED,
        help="the folder of the first model and the counts. Runs found there are skipped (default: the published one)",
    )
    return parser.parse_args()


def _save(path, result):
    write_whole(path, json.dumps(result).encode() + b"\n")


def main():
    args = _arguments()
    torch.set_num_threads(1)
    logging.disable_progress_bar()
    start = args.out.absolute() / "start"
    if not (args.out / summary.START).exists():
        print("Pre-training", file=sys.stderr)
        task.save_model(task.pretrained(), start)
        _save(args.out / summary.START, {"correct": task.count_correct(task.load_model(start))})
    runs = [(name, seed) for seed in range(1, args.seeds + 1) for name in args.arms]
    if missing := [run for run in runs if not summary.run_file(args.out, args.rollouts, *run).exists()]:
        with tempfile.TemporaryDirectory(dir="/tmp") as scratch, forked_python(Path(scratch)) as python:
            for name, seed in missing:
                print(f"Training {name}, seed {seed}", file=sys.stderr)
                with tempfile.TemporaryDirectory(dir=scratch) as folder:
                    result = arms.run(arms.ARMS[name], seed, args.rollouts, start, Path(folder), python)
                _save(summary.run_file(args.out, args.rollouts, name, seed), result)
    print(summary.write(args.out, args.rollouts))


if __name__ == "__main__":
    main()
