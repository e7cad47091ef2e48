"""Run logs with names and groups: what each had cost by a step, and how far its validations can be trusted."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from verl_brorl.analysis.statuses import TRAIN, Statuses
from verl_brorl.errors import UsageError
from verl_brorl.files.evaluations import PASS_RATES_FILE, SETTINGS_FILE, read_settings
from verl_brorl.files.migrations import evaluation_notes, under_problem_ids
from verl_brorl.files.visits import WHY_NO_VISITS, Log, Visits, find_parent, first_step
from verl_brorl.run_log import FILE_NAME, Gaps, History, ProblemCount, Step, read_history

# A token's arithmetic, where generating it is 1. A backward pass takes twice that of a forward pass.
PASS_WEIGHTS = {"old_log_probs": 1, "reference": 1, "update": 3, "values": 1, "critic_update": 3}

MARK = "*"
CAUTION = "Caution:"
SKIPPING = (
    "a step's accuracy is not the data set's. "
    "The record's accuracy counts each visited problem once, at its latest visits, so it lags"
)
_GYM = "reasoning_gym"

MAX_METHODS = 20  # As many as the plots have colours.
MAX_RUNS = 200
_LISTED_RESUMES = 20
_NEAR_THE_BUDGET = 0.9


@dataclass(frozen=True)
class Cost:
    label: str
    of: Callable[[Step], float]
    text: Callable[[float], str]
    meaning: str


def _compute(step: Step) -> float:
    passes = (step.trained_tokens or {}).items()
    return step.generated_tokens + sum(PASS_WEIGHTS.get(name, 0) * tokens for name, tokens in passes)


def _clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


COMPUTE = Cost(
    "compute",
    _compute,
    "{:,.0f}".format,
    "Compute is generated tokens, plus 1 for each token of a forward pass of training (old log-probabilities, "
    "reference, values) and 3 for each token of an update. It takes the models to be of one size.",
)
GENERATED = Cost(
    "generated tokens",
    lambda step: step.generated_tokens,
    "{:,.0f}".format,
    "Generated tokens leave out what the passes of training cost.",
)
TIME = Cost("time", lambda step: step.seconds, _clock, "Time is that of the steps, so it needs equal hardware.")
COSTS = {"compute": COMPUTE, "generated": GENERATED, "time": TIME}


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


def cautions(validations: Sequence[Validation]) -> list[str]:
    """The notes for a table or a plot that shows these together."""
    return [*sampling_notes(validations), *filter(None, map(_gap_note, validations))]


def sampling_notes(validations: Sequence[Validation]) -> Iterator[str]:
    runs: dict[str, dict[str, None]] = defaultdict(dict)
    for each in validations:
        runs[each.settings].setdefault(each.run)
    unknown = runs.pop("", {})
    if sampled_differently(validations):
        listed = "; ".join(f"{settings} in {', '.join(names)}" for settings, names in runs.items())
        yield f"{CAUTION} the sampling settings differ, which alone can move a score: {listed}."
    if unknown and len({each.run for each in validations}) > 1:
        yield f"The sampling settings of {', '.join(unknown)} are not logged. Check that they are the same in all."


def _gap_note(validation: Validation) -> str:
    def counted(gaps: Gaps) -> str:
        kinds = {"missing sample": gaps.missing, "verifier time-out": gaps.timeouts, "verifier error": gaps.errors}
        return ", ".join(f"{count:,} {kind}(s)" for kind, count in kinds.items() if count)

    listed = "; ".join(f"{counted(gaps)} in {name}" for name, gaps in validation.benchmark_gaps.items())
    return listed and f"{CAUTION} {validation.name} is marked {MARK} for {listed}."


@dataclass(frozen=True)
class Run:
    name: str
    history: History
    parent: "Run | None" = None  # the run from whose checkpoint it started
    group: str | None = None  # of seeds
    folder: Path = Path()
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
        """Itself, its parent, and so on."""
        return [self, *(self.parent.ancestry if self.parent else ())]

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
        joined = _with_validations(self.history, earlier, lambda step: step <= start)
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

    def notes(self) -> Iterator[str]:
        """What a reader must know of the log to trust the figures."""
        history = self.history
        if self.parent:
            yield f"continues {self.parent.name} from step {self.first_step:,}, whose cost its curves include"
        if resumes := history.resumed_at[bool(self.parent) :]:
            others = f" and {len(resumes) - _LISTED_RESUMES:,} more" * (len(resumes) > _LISTED_RESUMES)
            yield f"resumed from step {', '.join(map(str, resumes[:_LISTED_RESUMES]))}{others}"
        if history.superseded_records:
            yield f"{history.superseded_records:,} record(s) left out, as a later start redid or abandoned them"
        if history.torn_lines:
            yield f"{len(history.torn_lines):,} unreadable line(s) left out, the first at line {history.torn_lines[0]}"
        if self.unlogged_steps:
            yield f"{self.unlogged_steps:,} step(s) are not in the log, so rollouts, tokens and time leave them out"
        if self.skipped:
            yield f"{self.skipped:,} prompt(s) were skipped, so {SKIPPING}"
        if history.steps and TRAIN not in self.statuses:
            yield f"its training problems have no statuses, as the log has no visits. {WHY_NO_VISITS}"
        if not self.validated_steps:
            yield "no validation is logged: set trainer.val_before_train=true and trainer.test_freq"
        elif len(self.validated_steps) == 1:
            yield f"validated only at step {self.validated_steps[0]}, so there is no before and after"


def by_method(runs: Sequence[Run]) -> dict[str, list[Run]]:
    methods = defaultdict(list)
    for run in runs:
        methods[run.method].append(run)
    return dict(methods)


def load_runs(alone: Sequence[Path], groups: Mapping[str, Sequence[Path]]) -> list[Run]:
    if not 1 <= (methods := len(alone) + len(groups)) <= MAX_METHODS:
        raise UsageError(f"a report takes 1 to {MAX_METHODS} runs or groups, not {methods}")
    if not all(name and seeds for name, seeds in groups.items()):
        raise UsageError("a group needs a name and then its runs: --group NAME RUN...")
    given = [(path, None) for path in alone] + [(path, name) for name, seeds in groups.items() for path in seeds]
    if len(paths := [path for path, _ in given]) > MAX_RUNS:
        raise UsageError(f"a report takes up to {MAX_RUNS} runs in all its groups, not {len(paths)}")
    names = _names(paths)
    if taken := groups.keys() & names[: len(alone)]:
        raise UsageError(f"{min(taken)} names both a group and a run outside it: give the group another name")
    histories = list(map(_read, paths))
    ids = {name: problem for history in histories for name, problem in history.problem_ids.items()}
    runs = [
        Run(name, _under_ids(history, ids), group=group, folder=_folder(path).resolve())
        for name, history, (path, group) in zip(names, histories, given, strict=True)
    ]
    return [_with_parent(run, runs) for run in runs]


def _under_ids(history: History, ids: Mapping[str, str]) -> History:
    """So that a log of an earlier release compares with a later one."""
    return replace(
        history, validations={step: under_problem_ids(each, ids) for step, each in history.validations.items()}
    )


def _folder(path: Path) -> Path:
    return path if path.is_dir() else path.parent


def _read(path: Path) -> History:
    history, folder = read_history(path), _folder(path)
    has_files = all((folder / name).is_file() for name in (SETTINGS_FILE, PASS_RATES_FILE))
    if history.evaluated and has_files and not history.gaps:
        settings = read_settings(folder)
        try:
            rows = pq.read_table(folder / PASS_RATES_FILE, columns=["data_source", "samples"]).to_pylist()
            sampling, missing = evaluation_notes(settings, rows)
        except (KeyError, TypeError, ValueError) as error:
            raise UsageError(f"{folder} is damaged ({error!r:.200}). Run its evaluation again") from error
        history.sampling[0] = [sampling]
        history.gaps[0] = {source: Gaps(missing=count) for source, count in missing.items()}
    return history


def _with_validations(history: History, other: History, wanted: Callable[[int], bool]) -> History:
    """With the other's validations at those of the wanted steps at which it has none itself."""
    steps = [step for step in other.validations if wanted(step) and step not in history.validations]
    parts = {name: getattr(other, name) for name in ("validations", "gaps", "sampling")}
    taken = {name: {step: part[step] for step in steps if step in part} for name, part in parts.items()}
    return replace(history, **{name: part | getattr(history, name) for name, part in taken.items()})


def _with_parent(run: Run, reported: Sequence[Run]) -> Run:
    found = find_parent(Log(run.folder, run.history), [Log(other.folder, other.history) for other in reported])
    if not found:
        return run
    parent = next((other for other in reported if other.history is found.history), None)
    parent = parent or Run(found.folder.name, _under_ids(found.history, run.history.problem_ids), folder=found.folder)
    parent = _with_parent(parent, reported)
    # The parent's validation of the checkpoint is this run's "before".
    history = _with_validations(run.history, parent.history, lambda step: step == run.first_step)
    return replace(run, history=history, parent=parent)


def usable_cost(runs: Sequence[Run], name: str) -> Cost:
    """That of the name, unless some log lacks it."""
    if name not in COSTS:
        raise UsageError(f"the cost must be one of {', '.join(COSTS)}, not {name!r}")
    cost = COSTS[name]
    if cost is COMPUTE and (lacking := [run.name for run in runs if not run.logs_compute]):
        why = f"{CAUTION} the cost is generated tokens, not compute, as steps of {', '.join(lacking)} have no trained"
        return replace(GENERATED, meaning=f"{why} tokens in the log. {GENERATED.meaning}")
    return cost


@dataclass(frozen=True)
class EqualCost:
    """By name, each run's last validation within what the cheapest run had spent at its last."""

    steps: dict[str, int]
    spent: dict[str, float]
    cost: Cost
    notes: list[str]


def equal_cost(runs: Sequence[Run], cost: Cost) -> EqualCost | None:
    parents = {run.parent.name for run in runs if run.parent}  # one that was continued is no rival of its children
    trained = [run for run in runs if run.validated_steps and run.history.steps]
    children = [run for run in trained if run.name not in parents or run.group]
    trained = children if len(children) > 1 else trained
    totals = {run.name: run.spent_by(run.validated_steps, cost) for run in trained}
    budget, cheapest = min(((each[-1], name) for name, each in totals.items() if each[-1]), default=(0, ""))
    within = {name: int((each <= budget).sum()) for name, each in totals.items()}
    compared = [run for run in trained if within[run.name]]
    if len(compared) < 2 or not budget:
        return None
    steps = {run.name: run.validated_steps[within[run.name] - 1] for run in compared}
    spent = {name: float(totals[name][within[name] - 1]) for name in steps}
    notes = [f"Each run's last validation within {cost.text(budget)}, which {cheapest} had spent at its last."]
    cases = {
        "left out, with no validation within that cost": [
            run.name for run in runs if run.name not in steps and (run.group or run.name in totals)
        ],
        f"judged at under {_NEAR_THE_BUDGET:.0%} of that cost, for want of a later validation": [
            name for name in steps if spent[name] < _NEAR_THE_BUDGET * budget
        ],
        "cheaper than in truth, as steps are not in the log": [run.name for run in compared if run.unlogged_steps],
    }
    notes += [cost.meaning, *(f"{CAUTION} {case}: {', '.join(names)}." for case, names in cases.items() if names)]
    return EqualCost(steps, spent, cost, notes)


def _names(paths: Sequence[Path]) -> list[str]:
    """The shortest ends of the paths that tell the runs apart."""
    places = [path.parent if path.name == FILE_NAME else path for path in map(Path, map(os.path.abspath, paths))]
    real = [os.path.realpath(place) for place in places]  # a link to a run would count as another seed
    if len(set(real)) < len(real):
        raise UsageError(f"{max(real, key=real.count)} is given twice: name each run once")
    lengths = range(1, max(len(place.parts) for place in places) + 1)
    ends = ([str(Path(*place.parts[-length:])) for place in places] for length in lengths)
    return next(names for names in ends if len(set(names)) == len(names))
