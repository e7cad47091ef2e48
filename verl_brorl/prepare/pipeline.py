"""A data set becomes Parquet files in verl's format. Rows stream through; only a few bytes of each stay in memory."""

import tempfile
from array import array
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO

import numpy as np

from verl_brorl.errors import UsageError
from verl_brorl.files.reading import ReadOptions, Record, Records, check_read_options, open_records, with_progress
from verl_brorl.files.writing import check_output
from verl_brorl.prepare.convert import Converter
from verl_brorl.prepare.gym_rows import PREFIX, GymOptions, Puzzles
from verl_brorl.prepare.images import stored_bytes
from verl_brorl.prepare.layout import Layout, column_key
from verl_brorl.prepare.options import ConvertOptions, Tallies
from verl_brorl.prepare.refine import SFT_COLUMNS, Refinements, Refiner, as_conversations
from verl_brorl.prepare.selection import Fingerprints, deduplication_mask, leak_groups, validation_mask
from verl_brorl.prepare.spool import Spool
from verl_brorl.text.prompts import message_text
from verl_brorl.text.terminal import Tally

# A wrong layout is refused after this many rows, not after all of them.
_ROWS_TO_JUDGE_LAYOUT = 1000


@dataclass(frozen=True)
class Outputs:
    train: Path
    drop_duplicates: bool = False
    validation: Path | None = None
    validation_size: float = 0
    seed: int | None = None


@dataclass(frozen=True)
class Written:
    path: Path
    rows: int
    rows_with_expert: int


@dataclass(frozen=True)
class Source:
    name: str
    rows: int
    layout: Layout
    copies_columns: bool
    notes: list[str]


@dataclass
class Summary(Tallies):
    sources: list[Source] = field(default_factory=list)
    files: list[Written] = field(default_factory=list)
    shuffled_options: bool = False


def prepare(
    names: str | Sequence[str],
    outputs: Outputs,
    columns: Mapping[str, str],
    reading: ReadOptions,
    converting: ConvertOptions,
    ignored: Sequence[str] = (),
    gym: GymOptions = GymOptions(),  # noqa: B008
    refinements: Refinements = Refinements(),  # noqa: B008
) -> Summary:
    """Converts the named sources to Parquet files in verl's format, and returns a summary of what it kept and dropped.

    `columns` maps a part, such as `gold`, to the column that the user named for it.
    """
    names, summary = [names] if isinstance(names, str) else list(names), Summary()
    _check_paths(names, [outputs.train, *filter(None, [outputs.validation])])
    check_read_options(names, reading)
    if refinements.for_sft and (unread := set(map(column_key, converting.kept_columns)) - set(SFT_COLUMNS)):
        raise UsageError(f"--keep-column {min(unread)}: supervised training reads only {', '.join(SFT_COLUMNS)}")
    if converting.keep_partial and refinements.for_sft:
        raise UsageError("--keep-partial would have supervised training learn to stop before the answer. Leave it out")
    if converting.keep_partial and converting.experts == 0:
        raise UsageError("--experts 0 keeps no trace, so --keep-partial has none to keep. Leave one of them out")
    converting = replace(converting, judges_last=refinements.for_sft)
    puzzles = {name: Puzzles(name, gym) for name in names if name.startswith(PREFIX)}
    _refuse_unused_gym_flags(puzzles, gym)
    with _open_scratch_file(outputs.train) as scratch, closing(Refiner(refinements, summary)) as refiner:
        spool, problems, experts = Spool(scratch), Fingerprints(), array("B")

        def add_source(name: str, generated: Records | None) -> None:
            """Converts and refines one source's rows, or the `generated` puzzles, and adds them to the spool."""
            layout = Layout(columns if generated is None else {}, ignored, converting.kept_columns)
            opened = nullcontext(generated) if generated else open_records(name, reading, layout.rate_header)
            converted = _convert_source(name, names, opened, layout, converting, summary)
            for row in filter(None, map(refiner.refine, converted)):
                gold, traces = row["reward_model"]["ground_truth"], [each["content"] for each in row["target"] or ()]
                chars = sum(map(len, [*map(message_text, row["prompt"]), gold, *traces]))
                spool.add(row, chars + stored_bytes(row.get("images")))
                problems.add(row["prompt"], row, gold)
                experts.append(bool(traces))

        for name in names:
            add_source(name, puzzles[name].training() if name in puzzles else None)
        if not problems:
            raise UsageError("no row is left: " + "; ".join(f"{count:,} x {why}" for count, why in summary.dropped))
        # Puzzles for validation are generated on top, so that training keeps all of the library's items.
        first_held_out = len(problems) if outputs.validation and len(puzzles) == len(names) == 1 else None
        if first_held_out:
            size = outputs.validation_size
            count = int(size) if size >= 1 else max(1, round(size * first_held_out))
            add_source(names[0], puzzles[names[0]].validation(count))
        _refuse_unused_flags(summary, outputs, {"ignore": ignored, "keep": converting.kept_columns}, bool(puzzles))
        has_expert = np.frombuffer(experts, dtype=bool)
        masks = _output_masks(problems, has_expert, outputs, summary.dropped, first_held_out)
        sizes = spool.write(masks, as_conversations if refinements.for_sft else None)
    summary.files = [
        Written(path, sizes[path], sizes[path] if refinements.for_sft else int(has_expert[mask].sum()))
        for path, mask in masks.items()
    ]
    return summary


def _refuse_unused_gym_flags(puzzles: Mapping[str, Puzzles], gym: GymOptions) -> None:
    """Refuses Reasoning Gym's flags where no source generates puzzles, or the task that they name."""
    if not puzzles and (gym.size is not None or gym.keep_lax):
        raise UsageError(f"--size and --keep-lax-tasks apply only to {PREFIX}TASK. Leave them out")
    if unused := gym.configs.keys() - {task for each in puzzles.values() for task in each.tasks}:
        raise UsageError(f"--task-config names {', '.join(unused)}, which no source generates")


def _refuse_unused_flags(
    summary: Summary, outputs: Outputs, named: Mapping[str, Sequence[str]], has_puzzles: bool
) -> None:
    """Refuses --ignore-column or --keep-column for a column that no source has, and a --seed that nothing uses."""
    for flag, name in ((flag, name) for flag, names in named.items() for name in names):
        if not any(column_key(name) in source.layout.seen for source in summary.sources):
            raise UsageError(f"--{flag}-column: there is no column {name!r}")
    if outputs.seed is not None and outputs.validation is None and not (summary.shuffled_options or has_puzzles):
        raise UsageError("--seed has nothing to draw here. Leave it out, or split off a validation set with --val-size")


def _output_masks(
    rows: Fingerprints, has_expert: np.ndarray, outputs: Outputs, dropped: Tally, first_held_out: int | None
) -> dict[Path, np.ndarray]:
    """Returns a mask of rows for each output file, after dropping duplicates and splitting off validation if asked."""
    problems, questions, golds = rows.columns()
    kept = deduplication_mask(problems ^ golds, has_expert) if outputs.drop_duplicates else np.ones_like(has_expert)
    dropped.add("duplicate prompt", count=int((~kept).sum()))
    if outputs.validation is None:
        return {outputs.train: kept}
    if first_held_out:
        held_out = np.arange(len(problems)) >= first_held_out
    else:
        held_out = validation_mask(leak_groups(problems, questions, golds), outputs.validation_size, outputs.seed or 0)
    return {outputs.train: kept & ~held_out, outputs.validation: kept & held_out}


def _check_paths(names: list[str], paths: list[Path]) -> None:
    """Refuses sources and outputs that are the same file, and an output that is no writable .parquet path."""
    files = [*(Path(name).expanduser() for name in names), *paths]
    if len({file.resolve() for file in files}) < len(files):
        raise UsageError("each source and each output must be different files. Choose another name")
    for path in paths:
        check_output(path, (".parquet",), any_case=False)  # verl tells the format by it


def _open_scratch_file(path: Path) -> IO[bytes]:
    """Opens a temporary file near `path`, and not in the system's folder, which is often small or is memory."""
    return tempfile.TemporaryFile(dir=next(folder for folder in path.resolve().parents if folder.exists()))


def _convert_source(
    name: str,
    names: list[str],
    opened: AbstractContextManager[Records],
    layout: Layout,
    options: ConvertOptions,
    summary: Summary,
) -> Iterator[Record]:
    """Yields one source's rows in verl's format, refuses an unusable layout, and adds the source to `summary`.

    Where there are several sources, each message and place starts with the source's name.
    """
    prefix = f"{name}: " if len(names) > 1 else ""
    read_before, kept = summary.rows_read, 0
    with _prefix_errors(prefix), opened as records:
        path = Path(name).expanduser()
        folder = path if path.is_dir() else path.parent
        converter = Converter(layout, options, summary, _data_source_name(name, names), records.separator, folder)
        for count, (place, row) in enumerate(with_progress(records, "Converting"), 1):
            with _prefix_errors(f"{place}: "):
                converted = converter.convert(prefix + place, row)
            if converted is not None:
                kept += 1
                yield converted
            if count == _ROWS_TO_JUDGE_LAYOUT:
                converter.require_sound_layout()
                if records.same_columns:
                    layout.require_chosen()
        if summary.rows_read == read_before:
            raise UsageError("the source has no rows. A CSV file needs a header, and then one row for each problem")
        converter.require_sound_layout()
        layout.require_chosen()
        if not kept:
            reasons = "; ".join(f"{count:,} x {reason}" for count, reason in summary.dropped)
            advice = "" if converter.has_golds else ". Name the columns with --prompt-column and --gold-column"
            raise UsageError(f"no row is usable: {reasons}{advice}")
    notes = records.notes
    if "from-0" in converter.choices.readings:
        notes.append("golds count the options from 0; see --choice-gold")
    summary.sources.append(Source(name, summary.rows_read - read_before, layout, converter.copies_columns, notes))
    summary.shuffled_options |= converter.choices.shuffled


@contextmanager
def _prefix_errors(prefix: str) -> Iterator[None]:
    """Puts `prefix` before the message of any `UsageError` that the block raises."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{prefix}{error}") from error


def _data_source_name(name: str, names: list[str]) -> str:
    """Returns a source's default `data_source`: its stem, after its folder's name if another source has that stem."""
    stem = _stem(name)
    if list(map(_stem, names)).count(stem) == 1:
        return stem
    return f"{Path(name).expanduser().resolve().parent.name}/{stem}"  # as for aime24/test.jsonl and amc23/test.jsonl


def _stem(name: str) -> str:
    """Returns a file's name without its suffixes, a folder's name, or a hub data set's name as it is."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path.resolve().name
    return Path(path.name.removesuffix(".gz")).stem if path.exists() else name
