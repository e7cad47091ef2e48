"""A data set becomes Parquet files in verl's format. Rows stream through; only a few bytes of each stay in memory."""

import tempfile
from array import array
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from verl_brorl.data.convert import Converter, ConvertOptions
from verl_brorl.data.layout import Layout
from verl_brorl.data.prompts import fingerprint, problem_text
from verl_brorl.data.read import ReadOptions, open_records, with_progress
from verl_brorl.data.records import Record, Records
from verl_brorl.data.selection import first_of_each, validation_mask
from verl_brorl.data.spool import Spool
from verl_brorl.data.tally import Tally
from verl_brorl.errors import UsageError
from verl_brorl.output_files import check_output

# A wrong layout is refused after this many rows, not after all of them.
_ROWS_TO_JUDGE_LAYOUT = 1000


@dataclass(frozen=True)
class Outputs:
    train: Path
    drop_duplicates: bool = False
    validation: Path | None = None
    validation_size: float = 0
    seed: int = 0


@dataclass(frozen=True)
class Written:
    path: Path
    rows: int
    rows_with_expert: int


@dataclass(frozen=True)
class Summary:
    rows_read: int
    files: list[Written]
    layout: Layout
    dropped: Tally
    without_expert: Tally
    changed: Tally
    copies_columns: bool
    notes: list[str]


def prepare(
    name: str, outputs: Outputs, columns: Mapping[str, str], reading: ReadOptions, converting: ConvertOptions
) -> Summary:
    """`columns` maps a part, such as `gold`, to the column that the user named for it."""
    layout = Layout(columns)
    _check_paths(name, [outputs.train, *filter(None, [outputs.validation])])
    with open_records(name, reading, layout.rate_header) as records, _scratch_beside(outputs.train) as scratch:
        converter = Converter(layout, converting, _data_source_name(name), records.semicolons)
        spool, problems, experts = Spool(scratch), array("Q"), array("B")
        for row in _converted(records, converter, layout):
            problem = problem_text(row["prompt"])
            spool.add(row, len(problem) + sum(len(message["content"]) for message in row["target"] or ()))
            problems.append(fingerprint(problem))
            experts.append(row["target"] is not None)
        if not problems:
            reasons = "; ".join(f"{count:,} x {reason}" for count, reason in converter.dropped)
            raise UsageError(f"no row is usable: {reasons}. Name the columns with --prompt-column and --gold-column")
        has_expert = np.frombuffer(experts, dtype=bool)
        masks = _select(np.frombuffer(problems, dtype=np.uint64), has_expert, outputs, converter.dropped)
        spool.write(masks)
    files = [Written(path, int(mask.sum()), int(has_expert[mask].sum())) for path, mask in masks.items()]
    return Summary(
        rows_read=converter.rows_read,
        files=files,
        layout=layout,
        dropped=converter.dropped,
        without_expert=converter.without_expert,
        changed=converter.changed,
        copies_columns=converter.copies_columns,
        notes=records.notes,
    )


def _converted(records: Records, converter: Converter, layout: Layout) -> Iterator[Record]:
    for count, (place, row) in enumerate(with_progress(records, "Converting"), 1):
        try:
            converted = converter.convert(place, row)
        except UsageError as error:
            raise UsageError(f"{place}: {error}") from error
        if converted is not None:
            yield converted
        if count == _ROWS_TO_JUDGE_LAYOUT:
            layout.require_prompt_and_gold()
            if records.same_columns:
                layout.require_chosen()
    if not converter.rows_read:
        raise UsageError("the source has no rows. A CSV file needs a header, and then one row for each problem")
    layout.require_prompt_and_gold()
    layout.require_chosen()


def _select(problems: np.ndarray, has_expert: np.ndarray, outputs: Outputs, dropped: Tally) -> dict[Path, np.ndarray]:
    kept = first_of_each(problems, has_expert) if outputs.drop_duplicates else np.ones_like(has_expert)
    dropped.add("duplicate prompt", count=int((~kept).sum()))
    if outputs.validation is None:
        return {outputs.train: kept}
    held_out = validation_mask(problems, outputs.validation_size, outputs.seed)
    return {outputs.train: kept & ~held_out, outputs.validation: kept & held_out}


def _check_paths(name: str, paths: list[Path]) -> None:
    if len({path.resolve() for path in (Path(name).expanduser(), *paths)}) <= len(paths):
        raise UsageError("the source and each output must be different files. Choose another name")
    for path in paths:
        check_output(path, (".parquet",), any_case=False)  # verl tells the format by it


def _scratch_beside(path: Path) -> IO[bytes]:
    """Not in /tmp, which is often small, or is memory."""
    return tempfile.TemporaryFile(dir=next(folder for folder in path.resolve().parents if folder.exists()))


def _data_source_name(name: str) -> str:
    path = Path(name).expanduser()
    if path.is_dir():
        return path.resolve().name
    return Path(path.name.removesuffix(".gz")).stem if path.exists() else name
