"""The tables on each run by itself: what training cost, and what it changed in validation."""

from collections.abc import Iterator, Sequence

from verl_brorl.analysis.runs import Run
from verl_brorl.analysis.scores import Pairing, Source, first_and_last, label, pass_rates
from verl_brorl.analysis.table import BLANK, Table, percent


def training_table(runs: Sequence[Run]) -> Table:
    return Table(
        "Training",
        ["run", "steps", "rollouts", "generated tokens", "time", "first accuracy", "last accuracy"],
        [_training_row(run) for run in runs],
        notes=[f"{run.name}: {note}." for run in runs for note in run.notes()],
    )


def _training_row(run: Run) -> list[str]:
    steps = [figures for _, figures in sorted(run.history.steps.items())]
    accuracies = [percent(step.accuracy) for step in steps if step.accuracy is not None] or [BLANK]
    minutes, seconds = divmod(round(sum(step.seconds for step in steps)), 60)
    return [
        run.name,
        f"{max(run.history.steps, default=0):,}",
        f"{sum(step.rollouts for step in steps):,}",
        f"{sum(step.generated_tokens for step in steps):,}",
        f"{minutes // 60}:{minutes % 60:02}:{seconds:02}",
        accuracies[0],
        accuracies[-1],
    ]


def validation_table(run: Run) -> Table:
    """For a run with at least one validation."""
    first, last = run.validated_steps[0], run.validated_steps[-1]
    when = f"at step {last:,}" if first == last else f"before (step {first:,}) and after (step {last:,})"
    pairings = first_and_last(run)
    return Table(
        f"Validation of {run.name}, {when}",
        ["source", "problems", "pass@1 before", "after", "k", "pass@k before", "after", "gained", "lost"],
        [_validation_row(source, pairing) for source, pairing in pairings.items()],
        notes=list(_validation_notes(pairings)),
    )


def _validation_row(source: Source, pairing: Pairing) -> list[str]:
    def scores(k: int) -> list[str]:
        return [percent(pass_rates(side, k).mean()) if side else BLANK for side in (pairing.before, pairing.after)]

    k = pairing.ks[-1]
    changes = [problem_count(count) for count in pairing.gained_and_lost()] if pairing.paired else [BLANK] * 2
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
