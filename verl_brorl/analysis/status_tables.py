"""What a run has learnt and forgotten, as tables and as JSON."""

from collections.abc import Iterator, Sequence
from typing import Any

from verl_brorl.analysis.problems import COLUMNS, Problem
from verl_brorl.analysis.runs import Run, sampled_differently
from verl_brorl.analysis.statuses import STATUSES, Statuses, evenly_spread, status_label, status_name
from verl_brorl.files.records import TRAIN, VAL
from verl_brorl.text.identity import without_instructions
from verl_brorl.text.templated import extract_user_turn
from verl_brorl.text.terminal import BLANK, Table, abridged, percent

TITLES = {TRAIN: "Training problems", VAL: "Validation problems"}
MEANING = (
    "Newly solved: at its latest visit but not at its first, which can be luck. Forgotten: failing for longer than "
    "chance explains. Solved at each visit: by at least one rollout, however low its pass rate, which is "
    "that of its latest visits."
)
_SHOWN_STEPS = 5
_SHOWN_CHARS, _SHOWN_CHARS_OF_A_DUMP = 60, 80


def status_tables(run: Run, examples: Sequence[Problem]) -> list[Table]:
    """Returns the tables of how many problems have each status, and one of example problems.

    A seed of a group gets only its last counts, or the seeds would bury the comparison.
    """
    tables = [_counts_table(run, each) for each in run.statuses.values()]
    return tables + ([examples_table(run, examples)] if tables and not run.group else [])


def _counts_table(run: Run, statuses: Statuses) -> Table:
    """Returns a table of how many problems have each status, such as never solved, at a few steps."""
    skips = statuses.partition == TRAIN and bool(run.skipped)
    steps = [max(statuses.snapshots)] if run.group else evenly_spread(list(statuses.snapshots), _SHOWN_STEPS)

    def row(step: int) -> Iterator[str]:
        snapshot = statuses.snapshots[step]
        yield BLANK if run.history.evaluated else f"{step:,}"
        yield from (f"{count:,}" for count in (snapshot.problems, *(snapshot.counts[each] for each in STATUSES)))
        if skips:
            yield BLANK if (accuracy := run.lineage.steps[step].accuracy) is None else percent(accuracy)
            yield percent(snapshot.accuracy)

    labels = (status_label(status_name(each)) for each in STATUSES)
    accuracies = ["step's accuracy", "record's accuracy"] if skips else []
    return Table(
        f"{'Problems' if run.history.evaluated else TITLES[statuses.partition]} of {run.name}",
        ["step", "visited", *labels, *accuracies],
        [list(row(step)) for step in steps],
        text_columns=0,
        notes=list(_status_caveats(run, statuses)),
    )


def _status_caveats(run: Run, statuses: Statuses) -> Iterator[str]:
    """Yields what limits the statuses, such as too few visits, missing steps or changed sampling."""
    problems, once = statuses.last.problems, statuses.visited_once()
    if once == problems:
        yield "Each problem has one visit, which is too few to tell what was learnt or forgotten."
    else:
        if once:
            yield f"{once:,} problem(s) have one visit, so their status rests on that alone."
        if few := statuses.too_few_to_show_forgetting():
            yield f"{few:,} solved problem(s) have too few samples to tell if one of them alone was forgotten."
    if statuses.visits.unknown_steps:
        yield f"{statuses.visits.unknown_steps:,} step(s) are left out, as no log at hand has their visits."
    if statuses.visits.evaluated is not None:
        unmet = len(statuses.record.rows) - problems
        left_out = f" {unmet:,} of its problems are left out, as training has not met them." if unmet else ""
        yield f"The evaluation from which the record started counts as a visit at step 0.{left_out}"
    if statuses.partition == VAL and len(statuses.visits.by_step) > 1:
        validations = [run.validation(step) for step in statuses.visits.by_step]
        if sampled_differently(validations):
            yield "The sampling settings changed between validations, which alone can change a status."
        if any(gaps.timeouts or gaps.errors for each in validations for gaps in each.gaps.values()):
            yield "The verifier's faults count as wrong answers, which alone can change a status."


def examples_table(run: Run, examples: Sequence[Problem]) -> Table:
    """Returns a table of example problems, with their status, text and pass rate.

    A dump has no sources and no indices, and its prompts are shown without their template.
    """

    def row(each: Problem) -> list[str]:
        whole = without_instructions(each.text or "")
        line = " ".join((extract_user_turn(whole) if run.dumps else whole).split())
        place = [] if run.dumps else [each.source or BLANK, BLANK if each.number is None else str(each.number)]
        text = (
            f"(id {each.id})"
            if each.text is None
            else abridged(line, _SHOWN_CHARS_OF_A_DUMP if run.dumps else _SHOWN_CHARS)
        )
        return [each.partition, status_label(each.status), *place, text, f"{each.visits:,}", f"{each.pass_rate:.1%}"]

    notes = []
    if any(each.text is None for each in examples):
        notes.append("An id stands for a problem whose text the folder lacks, as those of earlier releases do.")
    origin = [] if run.dumps else ["source", "index"]
    header = ["set", "status", *origin, "text", "visits", "pass rate"]
    return Table(f"Examples from {run.name}", header, list(map(row, examples)), len(header) - 2, notes)


def status_fields(run: Run, examples: Sequence[Problem]) -> dict[str, Any]:
    """Returns the counts of statuses by step, the examples and the caveats for JSON, for training and validation."""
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
            "notes": list(_status_caveats(run, statuses)),
        }
        for partition, statuses in run.statuses.items()
    }
