"""What a run has learnt and forgotten, as tables and as JSON."""

from collections.abc import Iterator, Sequence
from typing import Any

from verl_brorl.analysis.problems import COLUMNS, Problem
from verl_brorl.analysis.runs import CAUTION, Run, sampled_differently
from verl_brorl.analysis.statuses import STATUSES, TRAIN, VAL, Statuses, evenly_spread, status_name
from verl_brorl.text.identity import without_instructions
from verl_brorl.text.terminal import BLANK, Table, percent

TITLES = {TRAIN: "Training problems", VAL: "Validation problems"}
MEANING = (
    "Newly solved: at its latest visit but not at its first, which can be luck. Forgotten: failing for longer than "
    "chance explains. Always solved: by some rollout at every visit."
)
_SHOWN_STEPS = 5
_SHOWN_CHARS = 60


def status_tables(run: Run, examples: Sequence[Problem]) -> list[Table]:
    """A seed of a group gets only its last counts, or the seeds would bury the comparison."""
    tables = [_counts_table(run, each) for each in run.statuses.values()]
    if tables and not run.group:
        tables[-1].notes.append(MEANING)
        tables.append(_examples_table(run, examples))
    return tables


def _counts_table(run: Run, statuses: Statuses) -> Table:
    skips = statuses.partition == TRAIN and bool(run.skipped)
    steps = [max(statuses.snapshots)] if run.group else evenly_spread(list(statuses.snapshots), _SHOWN_STEPS)

    def row(step: int) -> Iterator[str]:
        snapshot = statuses.snapshots[step]
        yield BLANK if run.history.evaluated else f"{step:,}"
        yield from (f"{count:,}" for count in (snapshot.problems, *(snapshot.counts[each] for each in STATUSES)))
        if skips:
            yield BLANK if (accuracy := run.lineage.steps[step].accuracy) is None else percent(accuracy)
            yield percent(snapshot.accuracy)

    return Table(
        f"{'Problems' if run.history.evaluated else TITLES[statuses.partition]} of {run.name}",
        ["step", "visited", *map(status_name, STATUSES), *["step's accuracy", "record's accuracy"] * skips],
        [list(row(step)) for step in steps],
        text_columns=0,
        notes=list(_notes(run, statuses)),
    )


def _notes(run: Run, statuses: Statuses) -> Iterator[str]:
    problems, once = statuses.last.problems, statuses.visited_once()
    if once == problems:
        yield "Each problem has one visit, which is too few to tell what was learnt or forgotten."
    else:
        if once:
            yield f"{once:,} problem(s) have one visit, so they count as never or always solved on that alone."
        if few := statuses.too_few_to_show_forgetting():
            yield f"{few:,} solved problem(s) have too few samples to tell if one of them alone was forgotten."
    if statuses.visits.unknown_steps:
        yield f"{CAUTION} {statuses.visits.unknown_steps:,} step(s) are left out, as no log at hand has their visits."
    if statuses.visits.evaluated is not None:
        unmet = len(statuses.record.rows) - problems
        left_out = f" {unmet:,} of its problems are left out, as training has not met them." * bool(unmet)
        yield f"The evaluation from which the record started counts as a visit at step 0.{left_out}"
    if statuses.partition == VAL and len(statuses.visits.by_step) > 1:
        validations = [run.validation(step) for step in statuses.visits.by_step]
        if sampled_differently(validations):
            yield f"{CAUTION} the sampling settings changed between validations, which alone can change a status."
        if any(gaps.timeouts or gaps.errors for each in validations for gaps in each.gaps.values()):
            yield f"{CAUTION} the verifier's faults count as wrong answers, which alone can change a status."


def _examples_table(run: Run, examples: Sequence[Problem]) -> Table:
    def row(each: Problem) -> list[str]:
        place = each.source or BLANK, BLANK if each.number is None else str(each.number)
        text = f"(id {each.id})" if each.text is None else _abridged(each.text)
        return [each.partition, each.status, *place, text, f"{each.visits:,}", f"{each.pass_rate:.1%}"]

    notes = ["The pass rate is that of the latest visits. --prompts FILE.csv writes every problem, with its history."]
    if any(each.text is None for each in examples):
        notes.append("An id stands for a problem whose text the folder lacks, as those of earlier releases do.")
    header = ["set", "status", "source", "index", "text", "visits", "pass rate"]
    return Table(f"Examples from {run.name}", header, list(map(row, examples)), text_columns=5, notes=notes)


def _abridged(text: str) -> str:
    """Both ends, since problems often share their first or last words."""
    line, half = " ".join(without_instructions(text).split()), _SHOWN_CHARS // 2
    return line if len(line) <= _SHOWN_CHARS else f"{line[: half + 5]} ... {line[10 - half :]}"


def status_fields(run: Run, examples: Sequence[Problem]) -> dict[str, Any]:
    """For JSON, by partition."""
    return {
        partition: {
            "steps": [
                {"step": step, "accuracy": each.accuracy} | {status_name(one): each.counts[one] for one in STATUSES}
                for step, each in statuses.snapshots.items()
            ],
            "examples": [
                {name: cell for name, cell in zip(COLUMNS, each, strict=True) if name != "history"}
                for each in examples
                if each.partition == partition
            ],
            "notes": list(_notes(run, statuses)),
        }
        for partition, statuses in run.statuses.items()
    }
