"""The tables on each run by itself: what training cost, and what it changed in validation."""

from collections.abc import Iterator, Sequence

from verl_brorl.analysis.costs import COMPUTE, TIME
from verl_brorl.analysis.runs import Run
from verl_brorl.analysis.scores import Pairing, Source, first_and_last, label, pass_rates
from verl_brorl.analysis.table import BLANK, Table, percent
from verl_brorl.analysis.validations import Validation, cautions


def training_table(runs: Sequence[Run]) -> Table:
    passes = ["tokens in updates", "compute"] * any(run.history.steps and run.logs_compute for run in runs)
    return Table(
        "Training",
        ["run", "steps", "rollouts", "generated tokens", *passes, "time", "first accuracy", "last accuracy"],
        [_training_row(run, bool(passes)) for run in runs],
        notes=[f"{run.name}: {note}." for run in runs for note in run.notes()],
    )


def _training_row(run: Run, with_passes: bool) -> list[str]:
    steps = [figures for _, figures in sorted(run.history.steps.items())]
    accuracies = [percent(step.accuracy) for step in steps if step.accuracy is not None] or [BLANK]
    updated = sum((step.trained_tokens or {}).get("update", 0) for step in steps)
    passes = [f"{updated:,}", COMPUTE.text(sum(map(COMPUTE.of, steps)))] if run.logs_compute else [BLANK] * 2
    return [
        run.name,
        f"{max(run.history.steps, default=0):,}",
        f"{sum(step.rollouts for step in steps):,}",
        f"{sum(step.generated_tokens for step in steps):,}",
        *passes * with_passes,
        TIME.text(sum(map(TIME.of, steps))),
        accuracies[0],
        accuracies[-1],
    ]


def validation_table(run: Run) -> Table:
    """For a run with at least one validation."""
    first, last = run.validated_steps[0], run.validated_steps[-1]
    when = f"at step {last:,}" if first == last else f"before (step {first:,}) and after (step {last:,})"
    pairings, shown = first_and_last(run), [run.validation(step) for step in sorted({first, last})]
    sides = (shown[0] if first != last or not last else None, shown[-1] if last else None)
    unscored = sorted({source for each in shown for source in each.gaps} - pairings.keys())
    return Table(
        f"Validation of {run.name}, {when}",
        ["source", "problems", "pass@1 before", "after", "k", "pass@k before", "after", "gained", "lost"],
        [_validation_row(source, pairings.get(source, Pairing([], [])), sides) for source in (*pairings, *unscored)],
        notes=[*cautions(shown), *_validation_notes(pairings)],
    )


def _validation_row(source: Source, pairing: Pairing, sides: Sequence[Validation | None]) -> list[str]:
    marks = [side.mark(source) if side else "" for side in sides]

    def scores(k: int) -> list[str]:
        marked = zip((pairing.before, pairing.after), marks, strict=True)
        return [(percent(pass_rates(counts, k).mean()) if counts else BLANK) + mark for counts, mark in marked]

    k = pairing.ks[-1] if pairing.samples else 1
    changes = [problem_count(n) + max(marks) for n in pairing.gained_and_lost()] if pairing.paired else [BLANK] * 2
    return [label(source), f"{len(pairing.after or pairing.before):,}", *scores(1), f"{k:,}", *scores(k), *changes]


def problem_count(count: float) -> str:
    """A count of problems, which has a fraction only when it is an expected value."""
    return f"{count:,.1f}".removesuffix(".0")


def _validation_notes(pairings: dict[Source, Pairing]) -> Iterator[str]:
    for source, pairing in pairings.items():
        if source is not None and pairing.unpaired:
            yield f"{source}: {pairing.unpaired:,} problem(s) left out, as only one of the two validations has them."
        if len(samples := pairing.samples) > 1:
            expected = "; gained and lost are expected counts at that k" if pairing.paired else ""
            spread = f"{samples[0]:,} to {samples[-1]:,} samples a problem"
            yield f"{label(source)}: {spread}, so k stops at {samples[0]:,}{expected}."
    if all(pairing.ks == [1] for pairing in pairings.values()):
        yield (
            "One sample a problem gives only pass@1. For pass@k, set n, do_sample=true and a temperature "
            "in actor_rollout_ref.rollout.val_kwargs."
        )
