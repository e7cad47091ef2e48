"""A run's history with its name and group: what it had cost by a step, and how far its validations can be trusted."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from verl_brorl.analysis.costs import Cost
from verl_brorl.analysis.statuses import Statuses
from verl_brorl.files.dumps import Dumps, NameFilter
from verl_brorl.files.evaluations import read_problem_names
from verl_brorl.files.records import TRAIN, VAL, ProblemName, read_names
from verl_brorl.files.transcripts import Example, read_examples
from verl_brorl.files.visits import WHY_NO_VISITS, Visits, first_step
from verl_brorl.run_log import Gaps, History, ProblemCount

MARK = "*"
_GYM = "reasoning_gym"

_LISTED_RESUMES = 20


def benchmark_of(source: str) -> str:
    """Reasoning Gym's tasks are one benchmark, or they would outvote all others."""
    return _GYM if source.startswith(f"{_GYM}/") else source


@dataclass(frozen=True)
class Validation:
    run: str
    step: int | None  # None for a model that `evaluate` scored
    counts: Sequence[ProblemCount]
    gaps: Mapping[str, Gaps]  # by source
    sampling: Sequence[Mapping[str, float | None]]  # empty if the log does not say

    @property
    def name(self) -> str:
        return self.run if self.step is None else f"{self.run} (step {self.step:,})"

    @cached_property
    def by_benchmark(self) -> dict[str, list[ProblemCount]]:
        groups = defaultdict(list)
        for count in self.counts:
            groups[benchmark_of(count.source)].append(count)
        return dict(groups)

    @property
    def benchmark_gaps(self) -> dict[str, Gaps]:
        totals: dict[str, Gaps] = defaultdict(Gaps)
        for source, gaps in sorted(self.gaps.items()):
            totals[benchmark_of(source)] += gaps
        return dict(totals)

    @property
    def settings(self) -> str:
        """Equal for settings that sample alike."""
        return " and ".join(sorted(set(map(_settings, self.sampling))))

    def mark(self, source: str | None) -> str:
        """For a score on that source, or on all of them."""
        return MARK * bool(self.gaps if source is None else self.gaps.get(source))


def _settings(sampling: Mapping[str, float | None]) -> str:
    temperature, top_p, top_k, tokens = map(sampling.get, ("temperature", "top_p", "top_k", "max_tokens"))
    parts = ["greedy"]
    if temperature != 0 and top_k != 1:
        parts = ["the server's temperature" if temperature is None else f"temperature {temperature:g}"]
        parts += [f"top_p {top_p:g}"] if top_p and top_p < 1 else []
        parts += [f"top_k {top_k:.0f}"] if top_k and top_k > 0 else []
    return ", ".join(parts + ([f"up to {tokens:,.0f} tokens"] if tokens else []))


def sampled_differently(validations: Sequence[Validation]) -> bool:
    return len({_settings(sampling) for each in validations for sampling in each.sampling}) > 1


@dataclass(frozen=True)
class Run:
    name: str
    history: History
    parent: "Run | None" = None  # the run from whose checkpoint it started
    group: str | None = None  # of seeds
    folder: Path = Path()
    dumps: Dumps | None = None  # if the history comes from those, and not from a log
    _totals: dict[Cost, np.ndarray] = field(default_factory=dict, init=False, compare=False)

    @property
    def method(self) -> str:
        """Runs of one method are pooled, and share a colour."""
        return self.group or self.name

    @cached_property
    def validated_steps(self) -> list[int]:
        return sorted(step for step, counts in self.history.validations.items() if counts)

    @cached_property
    def first_step(self) -> int:
        return first_step(self.history)

    @property
    def ancestry(self) -> list["Run"]:
        """Itself, its parent, and so on. It ends before a stock run's dumps, which know problems by other ids."""
        return [self, *(self.parent.ancestry if self.parent and bool(self.parent.dumps) == bool(self.dumps) else ())]

    @cached_property
    def statuses(self) -> dict[str, Statuses]:
        """By partition, for those of which it has a visit."""
        training = Statuses(TRAIN, Visits.of([run.history for run in self.ancestry]))
        both = training, Statuses.of_validations(self.lineage.validations)
        return {each.partition: each for each in both if each.snapshots}

    @cached_property
    def skipped(self) -> int:
        """How many prompts its steps passed over, those of its parent included."""
        return sum(step.skipped for step in self.lineage.steps.values())

    @cached_property
    def lineage(self) -> History:
        """Its own records, after those of its parent up to the checkpoint."""
        if not self.parent:
            return self.history
        earlier, start = self.parent.lineage, self.first_step
        steps = {step: figures for step, figures in earlier.steps.items() if step <= start}
        joined = with_validations(self.history, earlier, lambda step: step <= start)
        return replace(joined, steps=steps | self.history.steps)

    @cached_property
    def logs_compute(self) -> bool:
        return all(step.trained_tokens is not None for step in self.lineage.steps.values())

    @cached_property
    def unlogged_steps(self) -> int:
        return max([0, *self.history.steps, *self.history.validations]) - len(self.lineage.steps.keys() - {0})

    @cached_property
    def _logged_steps(self) -> np.ndarray:
        return np.array(sorted(self.lineage.steps), dtype=int)

    def validation(self, step: int) -> Validation:
        history = self.lineage
        found = history.validations[step], history.gaps.get(step, {}), history.sampling.get(step, [])
        return Validation(self.name, None if history.evaluated else step, *found)

    def spent_by(self, steps: Sequence[int], cost: Cost) -> np.ndarray:
        """The total over the logged steps up to each of `steps`, those of its parent included."""
        if cost not in self._totals:
            each = (cost.of(self.lineage.steps[step]) for step in self._logged_steps.tolist())
            self._totals[cost] = np.cumsum([0, *each], dtype=float)
        return self._totals[cost][np.searchsorted(self._logged_steps, steps, side="right")]

    def problem_names(self, is_wanted: NameFilter | None = None) -> Iterable[ProblemName]:
        """Returns at least the wanted ones. Only a dump's are slow to fetch."""
        if self.dumps:
            return (name for partition in (TRAIN, VAL) for name in self.dumps.names(partition, is_wanted))
        return read_problem_names(self.folder) if self.history.evaluated else read_names(self.folder)

    def transcripts(self) -> list[Example]:
        return self.dumps.examples if self.dumps else read_examples(self.folder)

    def faults(self) -> Iterator[tuple[int, str]]:
        """Yields what can make the figures wrong, each as a count, which may be 0, and the words that follow it."""
        yield len(self.history.torn_lines), "unreadable line(s) of the log are left out"
        yield self.unlogged_steps * bool(self.history.steps), "step(s) are not in the log, so costs leave them out"
        yield self.skipped, "prompt(s) were skipped, so a step's accuracy is not the data set's, and the record's lags"
        yield from self.dumps.faults() if self.dumps else ()

    def notes(self) -> Iterator[str]:
        """What else a reader may want to know of the log."""
        history = self.history
        if self.parent:
            yield f"continues {self.parent.name} from step {self.first_step:,}, whose cost its curves include"
        if resumes := history.resumed_at[bool(self.parent) :]:
            others = f" and {len(resumes) - _LISTED_RESUMES:,} more" * (len(resumes) > _LISTED_RESUMES)
            yield f"resumed from step {', '.join(map(str, resumes[:_LISTED_RESUMES]))}{others}"
        if history.superseded_records:
            yield f"{history.superseded_records:,} record(s) left out, as a later start redid or abandoned them"
        if history.steps and TRAIN not in self.statuses:
            yield f"its training problems have no statuses, as the log has no visits. {WHY_NO_VISITS}"
        if history.validations.keys() - history.gaps.keys():
            yield "missing samples and the verifier's faults are not logged"


def by_method(runs: Sequence[Run]) -> dict[str, list[Run]]:
    methods = defaultdict(list)
    for run in runs:
        methods[run.method].append(run)
    return dict(methods)


def with_validations(history: History, other: History, wanted: Callable[[int], bool]) -> History:
    """With the other's validations at those of the wanted steps at which it has none itself."""
    steps = [step for step in other.validations if wanted(step) and step not in history.validations]
    parts = {name: getattr(other, name) for name in ("validations", "gaps", "sampling")}
    taken = {name: {step: part[step] for step in steps if step in part} for name, part in parts.items()}
    return replace(history, **{name: part | getattr(history, name) for name, part in taken.items()})
