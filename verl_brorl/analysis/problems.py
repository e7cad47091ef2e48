"""A run's problems by name, with their figures: a few as examples, or all of them in a file."""

import csv
from collections.abc import Container, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from verl_brorl.analysis.exports import escape_formula
from verl_brorl.analysis.runs import Run
from verl_brorl.analysis.statuses import Statuses, status_name
from verl_brorl.files.records import VAL, ProblemName
from verl_brorl.record.table import COUNTS, Status, problem_id_to_int

_BATCH = 4096  # problems
_ONLY_EVALUATED = "evaluated"  # the partition of a problem that the record started with, and training has not met
_TYPES = dict.fromkeys(("visits", "first_success", "last_success"), pa.int64()) | {"pass_rate": pa.float64()}
_STATUS_NAMES = {status.value: status_name(status) for status in Status}

Names = dict[tuple[str, str | None, str], ProblemName]  # by partition, by source in validation, and by id


class Problem(NamedTuple):
    """One row of the table of problems. Its source, index and text are None if the run has not stored them."""

    run: str
    partition: str
    source: str | None
    number: Any  # its extra_info.index
    id: str
    status: str
    visits: int
    pass_rate: float | None
    first_success: int | None
    last_success: int | None
    history: str
    text: str | None


COLUMNS = ["index" if name == "number" else name for name in Problem._fields]


def example_problems(run: Run) -> list[Problem]:
    """Returns a few problems of each status in each partition, without their histories."""
    chosen = [(each, place) for each in run.statuses.values() for place in each.examples()]
    names = _load_names(run, {each.key(place)[1] for each, place in chosen}) if chosen else {}
    return [_describe_problem(run, each, place, names, "") for each, place in chosen]


def write_problems(runs: Sequence[Run], path: Path) -> None:
    """Writes a row for each problem of each run, with its status and history, as CSV or as Parquet."""
    problems = chain.from_iterable(map(_all_problems, runs))
    if path.suffix.lower() == ".csv":
        with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            rows = (map(escape_formula, each) for each in problems)
            # Quoted, since some spreadsheets would start a new cell at a semicolon.
            csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows(chain([COLUMNS], rows))
        return
    schema = pa.schema({name: _TYPES.get(name, pa.string()) for name in COLUMNS})
    with pq.ParquetWriter(path, schema) as writer:
        while batch := list(islice(problems, _BATCH)):
            columns = zip(COLUMNS, zip(*batch, strict=True), strict=True)
            encoded = {name: cells if name in _TYPES else list(map(_encode_utf8, cells)) for name, cells in columns}
            writer.write_table(pa.table(encoded, schema))


def is_problems_file(path: Path) -> bool:
    """Returns whether `write_problems` wrote this Parquet file, so that a slip cannot replace a data set."""
    try:
        return {"run", "partition", "status", "history"} <= set(pq.read_schema(path).names)
    except ValueError:
        return False


def _encode_utf8(cell: Any) -> bytes | None:
    """Returns the cell's text as UTF-8, with invalid characters escaped. None stays None."""
    return None if cell is None else str(cell).encode(errors="backslashreplace")


def _all_problems(run: Run) -> Iterator[Problem]:
    """Yields each of the run's training and validation problems, with its history."""
    names = _load_names(run)
    for each in run.statuses.values():
        for place, history in enumerate(_format_histories(each)):
            yield _describe_problem(run, each, place, names, history)


def _describe_problem(run: Run, statuses: Statuses, place: int, names: Names, history: str) -> Problem:
    """Returns the source, text, status and counts of the problem at index `place` of the record."""
    source, problem = statuses.key(place)
    number = text = None
    if name := names.get((statuses.partition, source, problem)):
        source, number, text = str(name.source), name.number, str(name.text)
    elif name := names.get((statuses.partition, None, problem)):  # another source has it too, under its own index
        text = str(name.text)
    known = statuses.record.history(statuses.record_id(place))
    return Problem(
        run.name,
        statuses.partition if statuses.record.rows["in_data"][place] else _ONLY_EVALUATED,
        source,
        number if isinstance(number, int | None) else str(number),
        str(name.problem) if name else problem,
        _STATUS_NAMES[statuses.by_place[place]],
        known.visits,
        known.pass_rate,
        known.first_success,
        known.last_success,
        history,
        text,
    )


def _format_histories(statuses: Statuses) -> Iterator[str]:
    """Yields each problem's visits as text, such as "step 3: 0/8; step 4: +1/56", in the record's order."""
    parts = [(0, statuses.visits.evaluated)] if statuses.visits.evaluated is not None else []
    steps, arrays = zip(*parts, *statuses.visits.by_step.items(), strict=True)
    visits = np.concatenate(arrays)
    order = np.argsort(visits["problem"], kind="stable")
    table = np.column_stack([np.repeat(steps, list(map(len, arrays))), *(visits[name] for name in COUNTS)])[order]
    problems, wanted = visits["problem"][order], statuses.record.rows["problem"]
    for start, end in zip(problems.searchsorted(wanted), problems.searchsorted(wanted, "right"), strict=True):
        yield "; ".join(
            f"step {step}: " + (f"{right}/{samples}" if samples else "") + (f"+{later_right}/{later}" if later else "")
            for step, samples, right, later, later_right in table[start:end].tolist()
        )


def _load_names(run: Run, wanted: Container[str] | None = None) -> Names:
    """Reads the sources, indices and texts of the wanted problems, from the run and its ancestors."""

    def is_wanted(partition: str, problem: str) -> bool:
        return wanted is None or _status_id(partition, problem) in wanted

    names: Names = {}
    for name in (name for each in reversed(run.ancestry) for name in each.problem_names(is_wanted)):
        partition = str(name.partition)
        problem = _status_id(partition, str(name.problem))
        if wanted is None or problem in wanted:
            names[partition, None, problem] = name
            if partition == VAL:
                names[partition, str(name.source), problem] = name
    return names


def _status_id(partition: str, problem: str) -> str:
    """Returns the id under which the statuses know a problem."""
    try:
        return problem if partition == VAL else f"{problem_id_to_int(problem):016x}"
    except ValueError:  # a damaged line names nothing
        return problem
