"""Which plots a report has, and their numbers. They follow from what the runs logged."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from verl_brorl.analysis.comparisons import Comparison
from verl_brorl.analysis.costs import TIME, Cost
from verl_brorl.analysis.plots import Line, Panel
from verl_brorl.analysis.runs import Run, Validation, benchmark_of
from verl_brorl.analysis.scores import Counts, Pairing, benchmark_weights, on_shared_problems, pass_rates
from verl_brorl.analysis.significance import score_interval
from verl_brorl.analysis.status_tables import TITLES
from verl_brorl.analysis.statuses import STATUSES, Snapshot, evenly_spread, status_label, status_name
from verl_brorl.files.dumps import EQUAL_SCORES
from verl_brorl.files.records import TRAIN
from verl_brorl.record.table import Status
from verl_brorl.run_log import Step

MAX_POINTS = 500  # of one curve
MAX_PANELS = 24  # of the benchmarks, and of a reward's parts
_SHARES = {"all_wrong": "All-wrong groups", "mixed": "Mixed groups", "all_right": "All-right groups"}


class Point(NamedTuple):
    value: float
    low: float = np.nan
    high: float = np.nan
    has_gaps: bool = False


Curve = Mapping[int, Point]  # by step


class Figures:
    """The panels of each section of a report.

    A run that only `evaluate` scored has no curve. A method's seeds are pooled in one line.
    """

    def __init__(self, runs: Sequence[Run], cost: Cost, comparison: Comparison | None) -> None:
        self._runs, self._comparison = runs, comparison
        has_costs = all(run.history.steps for run in runs if not run.history.evaluated)
        self._cost = cost if has_costs else None
        self._validations = list(map(self._plotted_validations, runs))

    def headline(self) -> list[Panel]:
        """Returns the panels at the report's top: validation scores, and for a lone run also training curves."""
        ks = self._comparison.ks if self._comparison else [1]
        panels = [panel for k in ks for panel in self._score_panel(k, None)] or list(self._pass_at_k_panel())
        if self._comparison and (cheapest := self._comparison.readings.cheapest) and self._cost:
            panels = [replace(panel, mark=(cheapest.spent or 0) / panel.unit) for panel in panels]
        if len(self._runs) == 1 or not panels:
            if len(panels) < 2:
                panels += self._step_panel("Training accuracy", lambda step: step.accuracy)
            taught_nothing = self._group_share_panel(EQUAL_SCORES, "Rollouts that taught nothing")
            panels += taught_nothing or self._group_share_panel("all_wrong", _SHARES["all_wrong"])
        return panels

    def benchmarks(self) -> list[Panel]:
        """Returns the panel of pass@k against k, and one of pass@1 for each of the largest benchmarks."""
        ends = (each[max(each)] for each in self._validations if each)
        sizes = Counter(benchmark_of(count.source) for each in ends for count in each.counts)
        names = sorted(name for name, _ in sizes.most_common(MAX_PANELS)) if len(sizes) > 1 else []
        return [*self._pass_at_k_panel(), *(panel for name in names for panel in self._score_panel(1, name))]

    def training(self) -> list[Panel]:
        """Returns the panels of training curves: accuracy, reward, kinds of groups, length, entropy and group size."""

        def part(name: str) -> list[Panel]:
            return self._step_panel(f"Reward: {name}", lambda step: (step.reward_parts or {}).get(name), "mean")

        def length(step: Step) -> float | None:
            return step.generated_tokens / step.rollouts if step.generated_tokens and step.rollouts else None

        parts = {name for run in self._runs for step in run.history.steps.values() for name in step.reward_parts or ()}
        panels = self._step_panel("Training accuracy", lambda step: step.accuracy)
        if any(run.skipped for run in self._runs):
            panels += self._snapshot_panel("The record's accuracy", TRAIN, lambda snapshot: snapshot.accuracy)
        panels += self._step_panel("Mean reward", lambda step: step.reward, "score")
        panels += [panel for name in sorted(parts)[:MAX_PANELS] for panel in part(name)]
        panels += [panel for name, title in _SHARES.items() for panel in self._group_share_panel(name, title)]
        panels += self._step_panel("Response length", length, "tokens a rollout")
        panels += self._step_panel("Entropy", lambda step: step.token_entropy, "nats a token")
        # Earlier releases logged entropy only on the scale of each recipe's loss, so no two methods may share an axis.
        title = "Entropy on the scale of the loss"
        legacy = self._step_panel(title, lambda step: None if step.token_entropy else step.entropy, "actor/entropy")
        for panel in legacy:
            panels += [replace(panel, lines=[line]) for line in panel.lines]
        return panels + self._step_panel("Growing groups", lambda step: step.cap or None, "rollouts a prompt, at most")

    def statuses(self) -> list[Panel]:
        """Returns a panel for each status, such as never solved, with its share of the problems over the steps."""

        def panels_for(partition: str, status: Status) -> list[Panel]:
            title = f"{TITLES[partition]}: {status_label(status_name(status))}"
            return self._snapshot_panel(title, partition, lambda snapshot: snapshot.counts[status] / snapshot.problems)

        panels = (panel for partition in TITLES for status in STATUSES for panel in panels_for(partition, status))
        return [panel for panel in panels if any(len(line.x) > 1 for line in panel.lines)]

    def _plotted_validations(self, run: Run) -> dict[int, Validation]:
        """Returns the run's validations to plot, by step.

        They keep only the problems on which the runs are compared, so that the curves agree with the table.
        """
        steps = evenly_spread(run.validated_steps, MAX_POINTS)
        found = {step: run.validation(step) for step in steps}
        if self._comparison and self._comparison.left_out:
            shared = self._comparison.problems
            found = {step: replace(v, counts=on_shared_problems([shared, v.counts])[1]) for step, v in found.items()}
        return {step: each for step, each in found.items() if each.counts}

    def _score_panel(self, k: int, benchmark: str | None) -> list[Panel]:
        """Returns the panel of validation's pass@k against cost, for one benchmark or with None for their mean."""

        def curve(validations: Mapping[int, Validation]) -> Iterator[tuple[int, Point]]:
            for step, each in validations.items():
                counts = each.counts if benchmark is None else each.by_benchmark.get(benchmark)
                if each.step is not None and counts and min(count.samples for count in counts) >= k:
                    has_gaps = bool(each.gaps) if benchmark is None else benchmark in each.benchmark_gaps
                    yield step, _score_point(counts, k, has_gaps)

        title = f"Validation's pass@{k}" if benchmark is None else f"{benchmark}: pass@{k}"
        return self._panel(title, [dict(curve(each)) for each in self._validations], against=self._cost)

    def _pass_at_k_panel(self) -> Iterator[Panel]:
        """Yields the panel of pass@k against k. Each run's last validation is solid, and its first dashed."""
        lines = []
        for end, validations_needed in (max, 1), (min, 2):
            ends = [
                (run, each[end(each)])
                for run, each in zip(self._runs, self._validations, strict=True)
                if len(each) >= validations_needed
            ]
            points = [
                (run, {k: _score_point(each.counts, k) for k in Pairing([], each.counts).ks}) for run, each in ends
            ]
            pooled = _pool_seeds((run, list(curve), curve) for run, curve in points)
            lines += pooled if end is max else [line._replace(is_dashed=True, band=None) for line in pooled]
        if lines:
            title = "pass@k, at first (dashed) and at last" if lines[-1].is_dashed else "pass@k"
            yield Panel(title, "k", None, lines)

    def _group_share_panel(self, name: str, title: str) -> list[Panel]:
        """Returns the panel of the share of one kind of group, such as "all_wrong", over the steps."""
        return self._step_panel(title, lambda step: (step.groups or {}).get(name))

    def _step_panel(
        self, title: str, figure: Callable[[Step], float | None], measure: str | None = None
    ) -> list[Panel]:
        """Returns the panel of `figure` over each run's training steps.

        A continued run's curve starts at its parent's last point. In a long run, a point is a mean over steps.
        """
        curves = []
        for run in self._runs:
            steps = run.lineage.steps
            numbers = np.fromiter(steps, int, len(steps))
            values = np.array(list(map(figure, steps.values())), dtype=float)  # None becomes NaN
            order = numbers.argsort()
            known = order[(numbers[order] >= run.first_step) & ~np.isnan(values[order])]
            spans = np.array_split(known, min(len(known), MAX_POINTS)) if len(known) else []
            curves.append({int(numbers[span[len(span) // 2]]): Point(values[span].mean()) for span in spans})
        return self._panel(title, curves, measure)

    def _snapshot_panel(self, title: str, partition: str, figure: Callable[[Snapshot], float]) -> list[Panel]:
        """Returns the panel of `figure` over each run's snapshots of its problems' statuses."""

        def curve(run: Run) -> Curve:
            snapshots = run.statuses[partition].snapshots if partition in run.statuses else {}
            return {step: Point(figure(each)) for step, each in snapshots.items() if step >= run.first_step}

        return self._panel(title, [{} if run.history.evaluated else curve(run) for run in self._runs])

    def _panel(
        self, title: str, curves: Sequence[Curve], measure: str | None = None, against: Cost | None = None
    ) -> list[Panel]:
        """Returns a list with one panel of the runs' curves, against steps or a cost. It is empty without a point."""
        drawn = [(run, curve) for run, curve in zip(self._runs, curves, strict=True) if curve]
        spent = [run.spent_by(list(curve), against) if against else np.array(list(curve)) for run, curve in drawn]
        label, unit = against.label if against else "steps", 1
        if against is TIME and drawn:
            longest = max(each[-1] for each in spent)
            label, unit = ("hours", 3600) if longest > 7200 else ("minutes", 60) if longest > 120 else ("seconds", 1)
        lines = _pool_seeds((run, x / unit, curve) for (run, curve), x in zip(drawn, spent, strict=True))
        return [Panel(title, label, measure, lines, unit=unit)] if lines else []


def _score_point(counts: Counts, k: int, has_gaps: bool = False) -> Point:
    """Returns the problems' mean pass@k with its confidence interval, as a point to plot."""
    return Point(*score_interval(pass_rates(counts, k), benchmark_weights(counts)), has_gaps)


def _pool_seeds(curves: Iterable[tuple[Run, Sequence[float] | np.ndarray, Curve]]) -> list[Line]:
    """Returns a line for each method: its seeds' mean curve where all of them reach, with their range as a band."""
    methods = defaultdict(list)
    for run, x, curve in curves:
        methods[run.method].append(np.column_stack([x, list(curve.values())]))
    lines = []
    for method, seeds in methods.items():
        start, end = max(seed[0, 0] for seed in seeds), min(seed[-1, 0] for seed in seeds)
        if len(seeds) == 1 or start > end:
            lines += [Line(method, s[:, 0], s[:, 1], s[:, 2:4].T, s[s[:, 4] > 0, :2]) for s in seeds]
            continue
        x = np.unique(np.concatenate([seed[:, 0] for seed in seeds]).clip(start, end))
        x = np.linspace(start, end, MAX_POINTS) if len(x) > MAX_POINTS else x
        y = np.array([np.interp(x, seed[:, 0], seed[:, 1]) for seed in seeds])
        stars = np.concatenate([seed[seed[:, 4] > 0, :2] for seed in seeds])
        lines.append(Line(method, x, y.mean(0), np.array([y.min(0), y.max(0)]), stars, is_pooled=True))
    return lines
