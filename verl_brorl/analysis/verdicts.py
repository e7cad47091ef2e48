"""A report's first screen: a verdict in a sentence, and one table."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from verl_brorl.analysis.advice import latest_steps, mean_group_share
from verl_brorl.analysis.comparisons import (
    AHEAD,
    BEHIND,
    NO_CLAIM,
    Comparison,
    benchmarks_table,
    format_interval,
    format_points,
    methods_table,
)
from verl_brorl.analysis.problems import Problem
from verl_brorl.analysis.progress import Progress
from verl_brorl.analysis.runs import Run, sampled_differently
from verl_brorl.analysis.status_tables import examples_table
from verl_brorl.analysis.statuses import status_name
from verl_brorl.analysis.summaries import Score, benchmark_table, training_table
from verl_brorl.files.dumps import EQUAL_SCORES
from verl_brorl.files.records import TRAIN, VAL
from verl_brorl.record.table import Status
from verl_brorl.text.terminal import Table

_MOST_BENCHMARKS = 3  # in the table of one run, which otherwise has only their mean


def verdict_on_methods(comparison: Comparison | None, runs: Sequence[Run]) -> Table:
    """Returns the table of methods, whose title is the verdict on the one that gains most over the control."""
    if comparison is None:
        title = "There is no comparison, since that needs validations of the same problems."
        trained = [run for run in runs if not run.history.evaluated]
        return replace(training_table(trained), title=title) if trained else Table(title)
    ranked = sorted(comparison.others, key=lambda method: -comparison.result(method, 1).difference.mean)
    title, *findings = [_describe_difference(comparison, method) for method in ranked] or [_describe_scores(comparison)]
    notes = []
    if cheapest := comparison.readings.cheapest:
        notes.append(f"Each curve is read at the cost of the last validation of {cheapest.run.name}, the cheapest run.")
    return replace(methods_table(comparison), title=title, findings=findings, notes=notes)


def _describe_difference(comparison: Comparison, method: str) -> str:
    """Returns a sentence that says whether the method beats the control, by how much, and with what interval."""
    control, cost = comparison.control, comparison.readings.cost.label
    difference, is_over_seeds, verdict = comparison.result(method, 1)
    if verdict == NO_CLAIM:
        why = (
            comparison.readings.obstacle
            or f"validations are too far from that cost, and allow {format_interval(difference)} points of pass@1"
        )
        return f"There is no verdict on {method} against {control} at equal {cost}, as {why}."
    verbs = {AHEAD: "beats", BEHIND: "loses to"} if is_over_seeds else {AHEAD: "scores above", BEHIND: "scores below"}
    when = f" at equal {cost}" if comparison.is_at_equal_cost(method) else ""
    mark, over = comparison.mark(None, control, method), "seeds" if is_over_seeds else "problems"
    text = f"{method} {verbs.get(verdict, 'is not clearly different from')} {control}{when}: "
    text += f"{format_points(difference.mean)}{mark} points of pass@1 "
    text += f"(95% interval over {over} {format_interval(difference)})"
    for k in comparison.ks[1:]:
        wide = comparison.result(method, k).difference
        text += f", and {format_points(wide.mean)}{mark} of pass@{k} ({format_interval(wide)})"
    if sampled_differently(validations := comparison.validations_of(control, method)):
        return f"{text}, but their sampling differs."
    rests_on_luck = verdict in verbs and not is_over_seeds and any(each.step is not None for each in validations)
    return f"{text}, but other seeds may not." if rests_on_luck else f"{text}."


def _describe_scores(comparison: Comparison) -> str:
    """Returns a sentence with the control's pass@1 and pass@k, and their intervals."""
    method = comparison.control
    scores = ((k, *comparison.score(method, k)) for k in comparison.ks)
    mark = comparison.mark(None, method)
    parts = (f"a pass@{k} of {mean:.1%}{mark} (95% interval {low:.1%} to {high:.1%})" for k, mean, low, high in scores)
    return f"{method} has {' and '.join(parts)}."


def verdict_on_run(
    run: Run,
    ends: Comparison | None,
    progress: Progress | None,
    scores: Sequence[Score],
    examples: Sequence[Problem],
) -> Table:
    """Returns the opening table for a lone run, whose title says whether it still improves.

    `ends` sets the run's last validation against its first, if it has two.
    """
    if progress is None:
        title = _describe_scores(ends) if ends else f"{run.name} has no step and no score yet."
        table = benchmark_table(scores) if scores else Table("")
        return replace(table, title=title)
    title = progress.verdict
    if ends:
        *earlier, (last, score) = ((each.steps[0], ends.score(name, 1)[0]) for name, (each,) in ends.methods.items())
        title += f" Its pass@1 is {score:.1%}{ends.mark(None, *ends.methods)} at step {last:,}"
        title += "".join(f", against {before:.1%} at step {first:,}" for first, before in earlier) + "."
    cure = next((line for line in progress.advice if line.startswith("Try")), None)
    findings = [*_describe_wasted_rollouts(run), *([cure] if cure else progress.advice[:2])]
    partition = TRAIN if TRAIN in run.statuses else VAL
    dead = [each for each in examples if (each.partition, each.status) == (partition, status_name(Status.NEVER_SOLVED))]
    if dead and (run.dumps or not (ends and ends.others)):
        table = examples_table(run, dead)
        table.notes.append("--prompts FILE.csv lists every problem, with its status and its whole text.")
    elif ends and ends.others:
        shown = ends.benchmarks if len(ends.benchmarks) <= _MOST_BENCHMARKS else []
        table = benchmarks_table(ends, ends.others[0], shown)
    else:
        table = training_table([run])
    return replace(table, title=title, findings=findings)


def _describe_wasted_rollouts(run: Run) -> Iterator[str]:
    """Yields sentences on how many problems were never solved, and how many groups were all wrong or all right."""
    if statuses := run.statuses.get(TRAIN) or run.statuses.get(VAL):
        never, problems = statuses.last.counts[Status.NEVER_SOLVED], statuses.last.problems
        kind = "training" if statuses.partition == TRAIN else "validation"
        once = ", though most have had only one visit" if statuses.visited_once() > problems / 2 else ""
        yield f"{never:,} of its {problems:,} {kind} problems ({never / problems:.0%}) were never solved{once}."
    latest = latest_steps(run)
    if any(step.groups for step in latest):
        wrong, right = mean_group_share(latest, "all_wrong"), mean_group_share(latest, "all_right")
        if run.dumps:
            now, ever = (mean_group_share(steps, EQUAL_SCORES) for steps in (latest, list(run.history.steps.values())))
            why = "as all in their group had one score"
            yield f"{now:.0%} of its latest rollouts taught nothing, {why}. Over the whole run it was {ever:.0%}."
        yield f"In the last quarter of its steps, {wrong:.0%} of the groups were all wrong and {right:.0%} all right."
