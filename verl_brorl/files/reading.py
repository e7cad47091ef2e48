"""Opens a file, a folder or a hub data set as a stream of rows."""

import codecs
import csv
import gzip
import json
import re
import sys
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from io import BufferedReader, TextIOWrapper
from itertools import chain, islice
from pathlib import Path
from typing import Any, Self, TextIO

import pyarrow as pa
import pyarrow.parquet as pq
from tqdm import tqdm

from verl_brorl.errors import UsageError
from verl_brorl.text.cells import TooDeep, check_nesting

Record = dict[str, Any]
Rating = Callable[[list[str]], int]  # counts the wanted columns among some names

# Far above a 100,000-token trace times a few dozen generations. A longer record is a broken file.
MAX_RECORD_CHARS = 64_000_000

FORMATS = {
    ".parquet": "parquet",
    ".json": "json",
    ".jsonl": "json",
    ".ndjson": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".txt": "csv",
}
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
VERL_SUFFIXES = (".parquet", ".json", ".jsonl")

SEPARATORS = ",;\t|"
HEADER_WITHIN_LINES = 50

_READ_CHARS = 1 << 20
# Files that were joined with `cat` have a byte-order mark in the middle.
_BETWEEN_RECORDS = re.compile(r"[\s\ufeff,\[\]]*")


@dataclass
class Records:
    """Rows, read lazily, each with its place in the words of a message: `line 7` or `row 7`."""

    rows: Iterator[tuple[str, Record]]
    # The size of the job and how much of it is done: in bytes, or in rows where `position` is None.
    total: int | None = None
    position: Callable[[], int] | None = None
    same_columns: bool = True  # false for JSON, where a column may first appear in the last row
    separator: str = ""  # of a CSV file
    notes: list[str] = field(default_factory=list)


def _number_rows(rows: Iterator[Record]) -> Iterator[tuple[str, Record]]:
    """Pairs each row with its place for messages: `row 1`, `row 2` and so on."""
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


@dataclass(frozen=True)
class ReadOptions:
    encoding: str | None = None
    subset: str | None = None
    split: str | None = None


def _source_format(name: str) -> str | None:
    """Returns "parquet", "json", "csv" or "hub" for a source's name, or None. A folder counts as "hub"."""
    path = Path(name).expanduser()
    kind = FORMATS.get(Path(path.name.lower().removesuffix(".gz")).suffix)
    return "hub" if path.is_dir() or (kind is None and not path.exists() and _HUB_NAME.fullmatch(name)) else kind


def check_read_options(names: list[str], options: ReadOptions) -> None:
    """Refuses --encoding, --subset or --split if none of the sources is of the kind that it applies to."""
    kinds = set(map(_source_format, names))
    if kinds <= {"hub", "parquet"}:
        _refuse_unused("text files", encoding=options.encoding)
    if "hub" not in kinds:
        _refuse_unused("hub data sets and folders", subset=options.subset, split=options.split)


@contextmanager
def open_records(name: str, options: ReadOptions, rate_header: Rating | None = None) -> Iterator[Records]:
    """Opens a file, a folder or a hub data set, and yields its rows as `Records`.

    A file that turns out to be unreadable inside the `with` block raises `UsageError`. `rate_header` counts the wanted
    columns among some names. With it, rows are also found inside one JSON object.
    """
    path, kind = Path(name).expanduser(), _source_format(name)
    if kind == "hub":
        yield _with_row_checks(_hub_records(str(path), options))
        return
    if not path.exists():
        raise UsageError(f"there is no file {name}")
    if kind is None:
        raise UsageError(f"cannot tell the format of {name}. Save it as one of {', '.join(FORMATS)}")
    with path.open("rb") as file:
        try:
            if kind == "parquet":
                yield _with_row_checks(_parquet_records(file))
            else:
                stream: Any = gzip.open(file) if path.suffix.lower() == ".gz" else file  # noqa: SIM115
                text = TextIOWrapper(stream, encoding=_codec(options.encoding))
                records = _csv_records(text, rate_header or len) if kind == "csv" else _json_records(text, rate_header)
                records.total, records.position = path.stat().st_size, file.tell
                yield _with_row_checks(records)
        except UnicodeError as error:
            raise UsageError(
                f"{name} is not {options.encoding or 'UTF-8'} text. Save it as UTF-8, or give `prepare` its encoding, "
                "such as --encoding utf-16 or --encoding cp1252"
            ) from error
        except (pa.ArrowInvalid, gzip.BadGzipFile, zlib.error, EOFError) as error:
            raise UsageError(f"{name} is damaged, or not in the format that its name says: {error}") from error


def with_progress(records: Records, description: str) -> Iterator[tuple[str, Record]]:
    """Yields the rows, with a progress bar on standard error after a second. A log file gets an update every 10 s."""
    with tqdm(
        desc=description,
        total=records.total,
        unit="B" if records.position else " rows",
        unit_scale=True,
        delay=1,
        mininterval=0.2 if sys.stderr.isatty() else 10,
    ) as bar:
        for count, row in enumerate(records.rows, 1):
            if count % 32 == 0:
                bar.update((records.position() if records.position else count) - bar.n)
            yield row
        bar.update((records.total or bar.n) - bar.n)


def _with_row_checks(records: Records) -> Records:
    """Makes the records refuse a row that is too deeply nested, as later stages recurse, or that Python cannot hold."""

    def check_rows(rows: Iterator[tuple[str, Record]]) -> Iterator[tuple[str, Record]]:
        try:
            for place, row in rows:
                check_nesting(row, place)
                yield place, row
        except OverflowError as error:  # such as a date after the year 9999
            raise UsageError(f"a column holds a value that Python cannot read ({error}). Remove it") from error

    records.rows = check_rows(records.rows)
    return records


def _refuse_unused(applies_to: str, **flags: str | None) -> None:
    """Raises `UsageError` if any of these flags was given, saying which sources it applies to."""
    for flag, value in flags.items():
        if value is not None:
            raise UsageError(f"--{flag} applies only to {applies_to}. Leave it out")


def _codec(encoding: str | None) -> str:
    """Returns Python's codec for --encoding. The default is UTF-8, with any byte-order mark skipped."""
    try:
        name = codecs.lookup(encoding or "utf-8").name
        "text".encode(name)  # some codecs, such as hex, are not for text
    except LookupError as error:
        raise UsageError(f"unknown encoding {encoding!r}. Examples are utf-8, utf-16 and cp1252") from error
    return "utf-8-sig" if name == "utf-8" else name


def _parquet_records(file: BufferedReader) -> Records:
    # Without a buffer size, Arrow reads a whole row group, which is often the whole file.
    parquet = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    rows = (row for batch in parquet.iter_batches(batch_size=256, use_threads=False) for row in batch.to_pylist())
    return Records(_number_rows(rows), total=parquet.metadata.num_rows)


def _hub_records(name: str, options: ReadOptions) -> Records:
    """Loads one split of a hub data set or a folder through `datasets`, keeping CSV cells as text."""
    import datasets

    try:
        splits = datasets.load_dataset(name, options.subset)
        first = next(iter(splits.values()))
        if first.info.builder_name == "csv":  # it has guessed the types, and read the gold 025 as 25
            as_text = datasets.Features({column: datasets.Value("string") for column in first.column_names})
            splits = datasets.load_dataset(name, options.subset, features=as_text, na_filter=False)
    except Exception as error:  # the hub, its client and each file format raise their own kinds
        raise UsageError(
            f"cannot load {name} as a hub data set or a folder: {error.__cause__ or error}. "
            "Check the name and --subset, or download the data and name its file"
        ) from error
    split = options.split or (next(iter(splits)) if len(splits) == 1 else "train")
    if split not in splits:
        raise UsageError(f"{name} has no split {split!r}. Choose one with --split: {', '.join(splits)}")
    notes = [f"read the split {split!r} of: {', '.join(splits)}"]
    return Records(_number_rows(iter(splits[split])), total=len(splits[split]), notes=notes)


def read_verl_rows(path: str, progress: bool = True) -> Iterator[tuple[str, Record]]:
    """Yields the rows of a data file, each with its place for messages, and refuses a format that verl cannot read."""
    if not Path(path).expanduser().is_file():
        raise UsageError(f"there is no file {path}")
    if not path.endswith(VERL_SUFFIXES):
        raise UsageError(f"verl reads only {', '.join(VERL_SUFFIXES)} files. Convert {path} with `verl-brorl prepare`")
    with open_records(path, ReadOptions()) as records:
        yield from with_progress(records, "Reading") if progress else records.rows


# CSV as spreadsheets save it. Every cell stays text, so that the gold `025` is not read as 25.
# The `csv` module parses it. Its Sniffer and pandas find no header below a title, and pandas accepts shifted cells.


def _csv_records(text: TextIO, rate_header: Rating) -> Records:
    """Returns a CSV file's rows, with the separator detected and any title lines above the header skipped."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))
    head = list(islice(iter(lambda: text.readline(MAX_RECORD_CHARS), ""), HEADER_WITHIN_LINES))
    start, separator = _find_header(head, rate_header)
    records = Records(_csv_rows(chain(head[start:], text), separator, start), separator=separator)
    if title := [line.strip() for line in head[:start] if line.strip(SEPARATORS + '" \r\n')]:
        records.notes.append(f"skipped {len(title)} line(s) above the header, starting with: {title[0][:60]}")
    return records


def _find_header(head: list[str], rate_header: Rating) -> tuple[int, str]:
    """Returns the header's line index and the separator: the pair in which `rate_header` finds the most columns."""

    def rate_candidate(candidate: tuple[int, str]) -> tuple[int, bool]:
        number, separator = candidate
        names = [name for name in next(csv.reader([head[number]], delimiter=separator), []) if name.strip()]
        return rate_header([name.strip().strip('"') for name in names]), len(names) > 1

    candidates = [(number, separator) for number in range(len(head)) for separator in SEPARATORS]
    return max(candidates, key=rate_candidate, default=(0, ","))


def _csv_rows(lines: Iterator[str], separator: str, lines_above: int) -> Iterator[tuple[str, Record]]:
    """Yields each CSV row as a dict with its line number, and refuses open quotes and rows with too many cells."""
    # Strict, because otherwise one unclosed quote would swallow the rest of the file.
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    line = lines_above + 1
    try:
        names = next(reader, [])
        header, width = _checked_header(names), 0
        line = lines_above + reader.line_num + 1
        for cells in reader:
            # A separator may end every row, but one in a single row has shifted its cells.
            width = width or (max(len(cells), len(names)) if any(cells) else 0)
            if any(cell.strip() for cell in cells[len(header) :]) or (len(cells) > width and any(cells)):
                raise UsageError(
                    f"line {line} has {len(cells)} cells, but the header has {len(header)}. "
                    f"Put double quotes around a cell that contains {separator!r}"
                )
            if [cell.strip() for cell in cells[: len(header)]] != header:  # joined files repeat their header
                cells += [""] * (len(header) - len(cells))
                yield f"line {line}", {name: cell for name, cell in zip(header, cells, strict=False) if name}
            line = lines_above + reader.line_num + 1
    except csv.Error as error:
        raise UsageError(
            f"the row at line {line} is not valid CSV ({error}). Close its quotes, and double any quote inside a cell"
        ) from error


def _checked_header(cells: list[str]) -> list[str]:
    """Returns a CSV header's names, stripped and without empty ones at the end. Refuses a repeated name."""
    header = [cell.strip() for cell in cells]
    while header and not header[-1]:
        header.pop()
    names = [name.casefold() for name in header if name]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise UsageError(f"the header has two columns named {repeated[0]!r}. Rename one")
    return header


# JSON and JSON Lines, a record at a time.


class TypedFloat(float):
    """A JSON number that prints as it was typed, so that the gold 0.10 or 3.14159265358979323846 keeps its digits."""

    typed: str

    def __new__(cls, typed: str) -> Self:
        number = super().__new__(cls, typed)
        number.typed = typed
        return number

    def __str__(self) -> str:
        return self.typed


# Not strict: a tab typed inside a string has only one meaning.
_DECODER = json.JSONDecoder(parse_float=TypedFloat, strict=False)


def _json_records(text: TextIO, rate_header: Rating | None) -> Records:
    """Returns a JSON or JSON Lines file's rows. With `rate_header`, they may be nested inside one object."""

    def unwrap_rows(rate: Rating) -> Iterator[tuple[str, Record]]:
        """Yields the rows, or, if the file is one object that wraps a table of rows, those of that table."""
        rows = _json_rows(text)
        first = list(islice(rows, 2))
        if len(first) == 1:
            check_nesting(whole := first[0][1], first[0][0])
            top_rating = rate(list(whole))
            tables = {key: table for key, table in _nested_tables(whole) if rate(list(table[0])) > top_rating}
            if all(rate([key]) for key in tables):  # then it is one row, with its messages, options or tests
                tables = {}
            if len(tables) > 1:
                raise UsageError(f"the JSON holds several lists of rows: {', '.join(tables)}. Save each as a file")
            for key, table in tables.items():
                records.notes.append(f"read the rows under {key or 'their keys'}")
                shared = {name: value for name, value in whole.items() if not isinstance(value, dict | list)}
                first = list(_number_rows(shared | row for row in table))
        yield from chain(first, rows)

    records = Records(unwrap_rows(rate_header) if rate_header else _json_rows(text), same_columns=False)
    return records


def _nested_tables(value: Any, key: str = "") -> Iterator[tuple[str, list[Record]]]:
    """Yields each table nested in a JSON value, with its dotted key: a list of objects, or similar objects by id."""
    items = list(value.values()) if isinstance(value, dict) else value
    are_objects = isinstance(items, list) and items and all(isinstance(item, dict) for item in items)
    if are_objects and (isinstance(value, list) or (len(items) > 1 and items[0].keys() & items[1].keys())):
        yield key, items
    elif isinstance(value, dict):
        for name, inner in value.items():
            yield from _nested_tables(inner, f"{key}.{name}" if key else name)


def _json_rows(text: TextIO) -> Iterator[tuple[str, Record]]:
    """Yields the objects of a JSON list or of JSON Lines one at a time, each with its place for messages.

    Not with ijson: it refuses NaN, takes quadratic memory on deep nesting, and crashes on very long integers.
    `json.loads` needs a whole list in memory, and Arrow changes a number's digits and refuses mixed types.
    """
    unread, position, count, line, is_list = "", 0, 0, 1, False
    while True:
        gap = _BETWEEN_RECORDS.match(unread, position)
        assert gap
        is_list = is_list if count else "[" in gap[0]
        place = f"row {count + 1}" if is_list else "line " + str(line + gap[0].count("\n"))
        punctuation = "".join(gap[0].replace("\ufeff", "").split()).replace("[]", "")
        try:
            record, end = _DECODER.raw_decode(unread, gap.end())
        except RecursionError as error:
            raise TooDeep(place) from error
        except ValueError as error:
            # The record may go on past what has been read. Doubling keeps the time linear in its length.
            unread, position, at_end = unread[position:], 0, gap.end() == len(unread)
            if more := text.read(min(max(_READ_CHARS, len(unread)), MAX_RECORD_CHARS - len(unread))):
                unread += more
                continue
            if at_end and punctuation == ("]" if is_list and count else "") and len(unread) < MAX_RECORD_CHARS:
                return
            cause = "the file ends early" if at_end else getattr(error, "msg", error)
            if len(unread) == MAX_RECORD_CHARS:
                cause = f"{cause}; a record has a limit of {MAX_RECORD_CHARS:,} characters"
            raise _invalid_json_error(place, cause) from error
        before_list_item = (",", "][") if count else ("[",)  # lists that were joined with `cat` have `][` between them
        if punctuation not in (before_list_item if is_list else ("",)):
            raise _invalid_json_error(place, "a comma or a bracket before it is missing or out of place")
        if not isinstance(record, dict):
            raise UsageError(f'{place} is not an object. Write each record as {{"problem": ..., "answer": ...}}')
        count, line, position = count + 1, line + unread.count("\n", position, end), end
        yield place, record


def _invalid_json_error(place: str, cause: object) -> UsageError:
    """Returns the error to raise for invalid JSON at that place."""
    return UsageError(f"the JSON is invalid in {place} ({cause}). Correct it there")
