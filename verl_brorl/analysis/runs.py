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
    """Returns a data source's benchmark. Reasoning Gym's tasks are one, or they would outvote all others."""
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
        """Returns the run's name, with the step if there is one."""
        return self.run if self.step is None else f"{self.run} (step {self.step:,})"

    @cached_property
    def by_benchmark(self) -> dict[str, list[ProblemCount]]:
        """Returns the problems' counts of right samples, grouped by benchmark."""
        groups = defaultdict(list)
        for count in self.counts:
            groups[benchmark_of(count.source)].append(count)
        return dict(groups)

    @property
    def benchmark_gaps(self) -> dict[str, Gaps]:
        """Returns each benchmark's numbers of missing samples, verifier time-outs and verifier errors."""
        totals: dict[str, Gaps] = defaultdict(Gaps)
        for source, gaps in sorted(self.gaps.items()):
            totals[benchmark_of(source)] += gaps
        return dict(totals)

    @property
    def settings(self) -> str:
        """Returns the sampling settings as text, which is equal for settings that sample alike."""
        return " and ".join(sorted(set(map(_describe_sampling, self.sampling))))

    def mark(self, source: str | None) -> str:
        """Returns "*" if this source, or with None any source, has missing samples or verifier failures, else ""."""
        has_gaps = self.gaps if source is None else self.gaps.get(source)
        return MARK if has_gaps else ""


def _describe_sampling(sampling: Mapping[str, float | None]) -> str:
    """Returns sampling parameters as text, without those that have no effect."""
    temperature, top_p, top_k, tokens = map(sampling.get, ("temperature", "top_p", "top_k", "max_tokens"))
    parts = ["greedy"]
    if temperature != 0 and top_k != 1:
        parts = ["the server's temperature" if temperature is None else f"temperature {temperature:g}"]
        if top_p and top_p < 1:
            parts.append(f"top_p {top_p:g}")
        if top_k and top_k > 0:
            parts.append(f"top_k {top_k:.0f}")
    if tokens:
        parts.append(f"up to {tokens:,.0f} tokens")
    return ", ".join(parts)


def sampled_differently(validations: Sequence[Validation]) -> bool:
    """Returns whether the validations were sampled with different settings."""
    return len({_describe_sampling(sampling) for each in validations for sampling in each.sampling}) > 1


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
        """Returns the name of the run's group of seeds, or else its own.

        Runs of one method are pooled, and share a colour.
        """
        return self.group or self.name

    @cached_property
    def validated_steps(self) -> list[int]:
        return sorted(step for step, counts in self.history.validations.items() if counts)

    @property
    def attempted_validation_steps(self) -> list[int]:
        """Returns the validated steps, and those whose validation lost every sample."""
        return sorted({*self.validated_steps, *(step for step, gaps in self.history.gaps.items() if gaps)})

    @cached_property
    def first_step(self) -> int:
        """Returns the step from which the run started, which is above 0 if it continues a checkpoint."""
        return first_step(self.history)

    @property
    def ancestry(self) -> list["Run"]:
        """Returns this run, its parent, and so on.

        The list ends before a stock run's dumps, which know problems by other ids.
        """
        return [self, *(self.parent.ancestry if self.parent and bool(self.parent.dumps) == bool(self.dumps) else ())]

    @cached_property
    def statuses(self) -> dict[str, Statuses]:
        """Returns the problems' statuses, such as never solved, for each of training and validation that has any."""
        training = Statuses(TRAIN, Visits.from_histories([run.history for run in self.ancestry]))
        both = training, Statuses.of_validations(self.lineage.validations)
        return {each.partition: each for each in both if each.snapshots}

    @cached_property
    def skipped(self) -> int:
        """Returns how many prompts its steps skipped, those of its parent included."""
        return sum(step.skipped for step in self.lineage.steps.values())

    @cached_property
    def lineage(self) -> History:
        """Returns the run's history, after that of its parent up to the checkpoint from which it started."""
        if not self.parent:
            return self.history
        earlier, start = self.parent.lineage, self.first_step
        steps = {step: figures for step, figures in earlier.steps.items() if step <= start}
        joined = with_validations(self.history, earlier, lambda step: step <= start)
        return replace(joined, steps=steps | self.history.steps)

    @cached_property
    def logs_compute(self) -> bool:
        """Returns whether every step has logged its trained tokens, from which compute is counted."""
        return all(step.trained_tokens is not None for step in self.lineage.steps.values())

    @cached_property
    def unlogged_steps(self) -> int:
        """Returns how many steps up to the last are in neither the run's log nor its parent's."""
        return max([0, *self.history.steps, *self.history.validations]) - len(self.lineage.steps.keys() - {0})

    @cached_property
    def _logged_steps(self) -> np.ndarray:
        return np.array(sorted(self.lineage.steps), dtype=int)

    def validation(self, step: int) -> Validation:
        """Returns the results and the sampling settings of the validation at this step."""
        history = self.lineage
        found = history.validations[step], history.gaps.get(step, {}), history.sampling.get(step, [])
        return Validation(self.name, None if history.evaluated else step, *found)

    def spent_by(self, steps: Sequence[int], cost: Cost) -> np.ndarray:
        """Returns the cumulative cost up to each of `steps`, that of the run's parent included."""
        if cost not in self._totals:
            each = (cost.of(self.lineage.steps[step]) for step in self._logged_steps.tolist())
            self._totals[cost] = np.cumsum([0, *each], dtype=float)
        return self._totals[cost][np.searchsorted(self._logged_steps, steps, side="right")]

    def problem_names(self, is_wanted: NameFilter | None = None) -> Iterable[ProblemName]:
        """Returns the ids, sources and texts of the run's problems.

        `is_wanted` filters only those of a dump, which are slow to fetch.
        """
        if self.dumps:
            return (name for partition in (TRAIN, VAL) for name in self.dumps.names(partition, is_wanted))
        return read_problem_names(self.folder) if self.history.evaluated else read_names(self.folder)

    def transcripts(self) -> list[Example]:
        """Returns the example prompts and responses that the report shows for this run."""
        return self.dumps.examples if self.dumps else read_examples(self.folder)

    def faults(self) -> Iterator[tuple[int, str]]:
        """Yields what can make the figures wrong, each as a count, which may be 0, and the words that follow it."""
        yield len(self.history.torn_lines), "unreadable line(s) of the log are left out"
        if self.history.steps:
            yield self.unlogged_steps, "step(s) are not in the log, so costs leave them out"
        yield self.skipped, "prompt(s) were skipped, so a step's accuracy is not the data set's, and the record's lags"
        if self.dumps:
            yield from self.dumps.faults()

    def notes(self) -> Iterator[str]:
        """Yields remarks on the log: the run's parent, its resumes, and what the log lacks."""
        history = self.history
        if self.parent:
            yield f"continues {self.parent.name} from step {self.first_step:,}, whose cost its curves include"
        if resumes := history.resumed_at[1:] if self.parent else history.resumed_at:
            others = f" and {len(resumes) - _LISTED_RESUMES:,} more" if len(resumes) > _LISTED_RESUMES else ""
            yield f"resumed from step {', '.join(map(str, resumes[:_LISTED_RESUMES]))}{others}"
        if history.superseded_records:
            yield f"{history.superseded_records:,} record(s) left out, as a later start redid or abandoned them"
        if history.steps and TRAIN not in self.statuses:
            yield f"its training problems have no statuses, as the log has no visits. {WHY_NO_VISITS}"
        if history.validations.keys() - history.gaps.keys():
            yield "missing samples and the verifier's faults are not logged"


def by_method(runs: Sequence[Run]) -> dict[str, list[Run]]:
    """Groups the runs by the name of their method, so that each list holds its seeds."""
    methods = defaultdict(list)
    for run in runs:
        methods[run.method].append(run)
    return dict(methods)


def with_validations(history: History, other: History, wanted: Callable[[int], bool]) -> History:
    """Returns `history` plus the validations of `other` at the wanted steps at which it has none itself."""
    steps = [step for step in other.validations if wanted(step) and step not in history.validations]
    parts = {name: getattr(other, name) for name in ("validations", "gaps", "sampling")}
    taken = {name: {step: part[step] for step in steps if step in part} for name, part in parts.items()}
    return replace(history, **{name: part | getattr(history, name) for name, part in taken.items()})
