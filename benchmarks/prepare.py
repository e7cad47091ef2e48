"""Time and peak memory of `verl-brorl prepare` on generated files of growing size.

python benchmarks/prepare.py [--rows 100000 1000000] [--formats csv jsonl]
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import pyarrow.parquet as pq

COMMAND = [sys.executable, "-c", "import sys; from verl_brorl.cli import main; sys.exit(main())"]


def problems(count: int) -> Iterator[dict[str, str]]:
    """Distinct prompts and golds, so that no cache helps, each with a trace that the reward has to judge."""
    for n in range(count):
        yield {
            "problem": f"A shop has {n} pens and gets 7 more from its supplier. How many pens does it have now?",
            "answer": str(n + 7),
            "solution": f"It starts with {n} pens.\nThe supplier adds 7, which makes $\\boxed{{{n + 7}}}$.",
        }


def write_source(path: Path, count: int) -> None:
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, ["problem", "answer", "solution"])
            writer.writeheader()
            writer.writerows(problems(count))
        else:
            file.writelines(json.dumps(row) + "\n" for row in problems(count))


def measure(source: Path, count: int) -> str:
    out = source.with_suffix(".parquet")
    start = time.perf_counter()
    process = subprocess.Popen([*COMMAND, "prepare", source, "--out", out, "--drop-duplicates"], stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    if status or pq.read_metadata(out).num_rows != count:
        sys.exit(f"prepare did not write {count:,} rows")
    cpu_seconds, peak_mb = usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024
    size_mb = source.stat().st_size / 2**20
    return f"| {source.suffix} | {count:,} | {size_mb:.0f} | {seconds:.0f} | {cpu_seconds:.0f} | {peak_mb:.0f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--formats", nargs="+", choices=["csv", "jsonl"], default=["csv", "jsonl"])
    args = parser.parse_args()
    print("| format | rows | file MiB | seconds | CPU seconds | peak MiB |\n" + "| --- " * 6 + "|")
    for suffix in args.formats:
        for count in args.rows:
            with tempfile.TemporaryDirectory() as folder:
                source = Path(folder, f"source.{suffix}")
                write_source(source, count)
                print(measure(source, count), flush=True)


if __name__ == "__main__":
    main()
