"""The report as one HTML page, with no script and nothing to fetch. Its plots follow from what the runs logged."""

from base64 import b64encode
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from verl_brorl.analysis import plots
from verl_brorl.analysis.plots import COLOURS, MAX_POINTS, Curve, Point
from verl_brorl.analysis.runs import (
    CAUTION,
    GENERATED,
    SKIPPING,
    TIME,
    Cost,
    Run,
    Validation,
    by_method,
    cautions,
    sampling_notes,
)
from verl_brorl.analysis.scores import Source, by_source, first_and_last, label, mean_with_margin
from verl_brorl.analysis.status_tables import MEANING, TITLES
from verl_brorl.analysis.statuses import STATUSES, TRAIN, Snapshot, evenly_spread, status_name
from verl_brorl.analysis.summaries import ONE_END, by_benchmark
from verl_brorl.record.table import Status
from verl_brorl.run_log import Step
from verl_brorl.text.terminal import Table

MAX_PLOTTED_SOURCES = 24
_SHARES = {"all_wrong": "All-wrong groups", "mixed": "Mixed groups", "all_right": "All-right groups"}

Plot = tuple[str, bytes]  # A caption, which is plain text, and an SVG image.
Curves = dict[Source, dict[int, Point]]


@dataclass(frozen=True)
class Section:
    title: str
    explanation: str
    rows: list[list[Plot]]
    notes: list[str] = field(default_factory=list)
    is_headline: bool = False


def plot_sections(runs: Sequence[Run], cost: Cost) -> list[Section]:
    plotted = [_plotted_validations(run) for run in runs]
    accuracies = list(map(_validation_accuracy, plotted))
    caps = _by_step(runs, lambda step: step.cap or None)
    sections = [
        _before_and_after(runs, accuracies, cost),
        _validation(runs, [each for of_run in plotted for each in of_run.values()], accuracies, cost),
        _training(runs, cost),
        *(_statuses(runs, partition) for partition in TITLES),
        Section(
            "Growing groups",
            "The most rollouts that a prompt has had, with its retries. It rises as fewer prompts need the budget.",
            [[("The cap", plots.cap_curves(runs, caps))]] if any(caps) else [],
        ),
    ]
    return [section for section in sections if any(section.rows)]


def _validation(
    runs: Sequence[Run], plotted: Sequence[Validation], accuracies: Sequence[Curves], cost: Cost
) -> Section:
    explanation = "The mean over benchmarks of pass@1. "
    if any(len(seeds) > 1 for seeds in by_method(runs).values()):
        explanation += "A group's line is the mean over its seeds, each joined by straight lines, as far as all reach. "
        explanation += "Its band is one standard deviation over seeds. "
    if any(len(seeds) == 1 for seeds in by_method(runs).values()):
        explanation += "A single run's band is its 95% interval over problems, not over training seeds."
    notes = [cost.meaning, *sampling_notes(plotted)]
    if marked := dict.fromkeys(each.run for each in plotted if each.gaps):
        notes.append(f"{CAUTION} a star marks missing samples or the verifier's faults, in {', '.join(marked)}.")
    if any(len(run.validated_steps) > MAX_POINTS for run in runs):
        notes.append(f"Only {MAX_POINTS} of a run's validations are plotted, evenly spread.")
    rows = _against_costs(runs, [curves.get(None, {}) for curves in accuracies], "pass@1", cost)
    return Section("Validation accuracy", explanation, rows, notes, is_headline=True)


def _training(runs: Sequence[Run], cost: Cost) -> Section:
    def plot(caption: str, measure: str, curves: Sequence[Curve], is_share: bool = False) -> list[Plot]:
        return [(caption, plots.curves(runs, curves, None, measure, is_share))] if any(curves) else []

    def share(name: str) -> list[Curve]:
        return _by_step(runs, lambda step: (step.groups or {}).get(name))

    shares = [each for name, caption in _SHARES.items() for each in plot(caption, "share", share(name), True)]
    lengths = _by_step(runs, lambda step: step.generated_tokens / step.rollouts if step.rollouts else None)
    others = plot("Response length", "tokens a rollout", lengths)
    others += plot("Entropy", "nats a token", _by_step(runs, lambda step: step.token_entropy))
    # Earlier releases logged entropy only on the scale of each recipe's loss, so no two methods may share an axis.
    scaled = _by_step(runs, lambda step: step.entropy if step.token_entropy is None else None)
    for method in by_method(runs):
        own = [curve if run.method == method else {} for run, curve in zip(runs, scaled, strict=True)]
        others += plot(f"{method}: entropy on the scale of its loss", "actor/entropy", own)
    explanation = (
        "Accuracy and the shares of groups describe each step's rollouts, before any filter and any growth. Entropy is "
        "the mean over the tokens of the groups trained on, so it leaves out those that a recipe drops."
    )
    if any(len(run.history.steps) > MAX_POINTS for run in runs):
        explanation += " In a long run, a point is the mean of several steps."
    accuracies = _against_costs(runs, _by_step(runs, lambda step: step.accuracy), "accuracy", cost)
    notes = [cost.meaning]
    if skipping := [run.name for run in runs if run.skipped]:
        notes.append(f"{CAUTION} prompts were skipped in {', '.join(skipping)}, so {SKIPPING}.")
        by_record = _by_snapshot(runs, TRAIN, lambda snapshot: snapshot.accuracy)
        accuracies = [[*row, *plot("The record's accuracy", "accuracy", by_record, True)] for row in accuracies]
    return Section("Training", explanation, [*accuracies, shares, others], notes)


def _statuses(runs: Sequence[Run], partition: str) -> Section:
    def plot(status: Status) -> list[Plot]:
        shares = _by_snapshot(runs, partition, lambda snapshot: snapshot.counts[status] / snapshot.problems)
        changes = any(len(curve) > 1 for curve in shares)
        return [(status_name(status).capitalize(), plots.curves(runs, shares, None, "share"))] if changes else []

    explanation = f"Each status's share of the problems visited so far. {MEANING}"
    return Section(TITLES[partition], explanation, [[each for status in STATUSES for each in plot(status)]])


def _by_snapshot(runs: Sequence[Run], partition: str, figure: Callable[[Snapshot], float]) -> list[Curve]:
    def snapshots(run: Run) -> dict[int, Snapshot]:
        return run.statuses[partition].snapshots if partition in run.statuses and not run.history.evaluated else {}

    return [
        {step: Point(figure(each)) for step, each in snapshots(run).items() if step >= run.first_step} for run in runs
    ]


def _by_step(runs: Sequence[Run], figure: Callable[[Step], float | None]) -> list[Curve]:
    """A continued run's curve starts at its parent's last point."""
    curves: list[Curve] = []
    for run in runs:
        steps = run.lineage.steps
        numbers = np.fromiter(steps, int, len(steps))
        values = np.array(list(map(figure, steps.values())), dtype=float)  # None becomes NaN
        order = numbers.argsort()
        known = order[(numbers[order] >= run.first_step) & ~np.isnan(values[order])]
        spans = np.array_split(known, min(len(known), MAX_POINTS)) if len(known) else []
        curves.append({int(numbers[span[len(span) // 2]]): Point(values[span].mean()) for span in spans})
    return curves


def _before_and_after(runs: Sequence[Run], accuracies: Sequence[Curves], cost: Cost) -> Section:
    ends = [run.validation(step) for run in runs for step in run.validated_steps if step in _ends(run)]
    sizes = Counter(count.source for each in ends for count in each.counts)
    sizes.update({source: 0 for curves in accuracies for source in curves if source is not None})
    sources: list[Source] = [None, *sorted(source for source, _ in sizes.most_common(MAX_PLOTTED_SOURCES))]
    changes = [first_and_last(run) for run in runs]
    against = cost if any(run.history.steps for run in runs) else None

    def row(source: Source) -> Iterator[Plot]:
        pairings = [change.get(source) for change in changes]
        mark = max((each.mark(source) for each in ends), default="")
        if any(pairing.ks != [1] for pairing in pairings if pairing):
            yield f"{label(source)}: pass@k{mark}", plots.pass_curves(runs, pairings)
        if any(pairing.paired for pairing in pairings if pairing):
            yield f"{label(source)}: solved at one end only{mark}", plots.solved_at_one_end(runs, pairings)
        of_source = [curves.get(source, {}) for curves in accuracies]
        if len(sizes) > 1 and source is not None and any(of_source):
            yield f"{source}: accuracy", plots.curves(runs, of_source, against, "pass@1")

    explanation = (
        "pass@k is the chance that k samples hold a right answer: dashed for the first validation, solid for the last. "
        f"{ONE_END}"
    )
    if len(sizes) > MAX_PLOTTED_SOURCES:
        explanation += f" Only the {MAX_PLOTTED_SOURCES} largest of {len(sizes):,} sources are plotted."
    return Section("Before and after", explanation, [list(row(source)) for source in sources], cautions(ends))


def _ends(run: Run) -> tuple[int, int]:
    return run.validated_steps[0], run.validated_steps[-1]


def _against_costs(runs: Sequence[Run], accuracies: Sequence[Curve], measure: str, cost: Cost) -> list[list[Plot]]:
    if not any(accuracies):
        return []
    costs = {each.label if each else "steps": each for each in (cost, None, GENERATED if cost is TIME else TIME)}
    return [[(f"Against {name}", plots.curves(runs, accuracies, each, measure)) for name, each in costs.items()]]


def _plotted_validations(run: Run) -> dict[int, Validation]:
    steps = [] if run.history.evaluated else run.validated_steps
    before = [run.first_step] if steps and run.lineage.validations.get(run.first_step) else []
    return {step: run.validation(step) for step in (*before, *evenly_spread(steps, MAX_POINTS))}


def _validation_accuracy(validations: dict[int, Validation]) -> Curves:
    curves: Curves = {}
    for step, each in validations.items():
        parts: dict[Source, list] = {None: list(by_benchmark(each.counts).values())}
        parts |= {source: [counts] for source, counts in by_source(each.counts).items()}
        for source, benchmarks in parts.items():
            curves.setdefault(source, {})[step] = Point(*mean_with_margin(benchmarks), bool(each.mark(source)))
    return curves


def render_page(names: Sequence[str], parts: Sequence[Table | Section]) -> str:
    jinja = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, trim_blocks=True, undefined=StrictUndefined
    )
    legend = list(zip(names, COLOURS, strict=False))
    page = jinja.get_template("page.html.jinja")
    return page.render(names=names, legend=legend, parts=parts, caution=CAUTION, base64=b64encode)
