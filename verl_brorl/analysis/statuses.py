"""The status of each problem of a run's training or validation, and the count of each status over the steps."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import lgamma, log
from typing import NamedTuple, Self

import numpy as np

from verl_brorl.files.records import VAL
from verl_brorl.files.visits import Visits
from verl_brorl.record.table import FALSE_DISCOVERY_RATE, VISIT, PromptRecord, Status
from verl_brorl.run_log import ProblemCount

# In the order in which they are shown.
STATUSES = (Status.NEVER_SOLVED, Status.NEWLY_SOLVED, Status.FORGOTTEN, Status.SOMETIMES_SOLVED, Status.ALWAYS_SOLVED)
_MAX_SNAPSHOTS = 201
_EXAMPLES, _DEAD_EXAMPLES = 2, 5  # of each status, and of the problems that were never solved
_EVIDENCE = {Status.FORGOTTEN: "grade", Status.ALWAYS_SOLVED: "right"}

ProblemKey = tuple[str | None, str]  # a source and an id. Training tells problems apart by their ids alone


def status_name(status: Status) -> str:
    """Returns the name of a status in the exported files, such as "never solved"."""
    return status.name.lower().replace("_", " ")


def status_label(name: str) -> str:
    """Returns the label under which a status is shown.

    "always solved" is reworded, since one right rollout at each visit is far from always right.
    """
    return "solved at each visit" if name == status_name(Status.ALWAYS_SOLVED) else name


class Snapshot(NamedTuple):
    counts: dict[Status, int]
    accuracy: float  # in which each problem counts once

    @property
    def problems(self) -> int:
        """Returns how many problems have been visited."""
        return sum(self.counts.values())


@dataclass(frozen=True)
class Statuses:
    """The statuses of a run's training or validation problems. A problem's place is its index in `record.rows`."""

    partition: str
    visits: Visits
    keys: Sequence[ProblemKey] | None = None  # by place, where the record knows a problem only by that number
    record: PromptRecord = field(default_factory=PromptRecord)
    snapshots: dict[int, Snapshot] = field(default_factory=dict)  # by step, evenly spread up to the last

    def __post_init__(self) -> None:
        wanted = set(evenly_spread(list(self.visits.by_step), _MAX_SNAPSHOTS))
        for step in self.visits.replay(self.record):
            if step in wanted and (accuracy := self.record.accuracy()) is not None:
                self.snapshots[step] = Snapshot(self.record.counts(), accuracy)

    @classmethod
    def of_validations(cls, validations: Mapping[int, Sequence[ProblemCount]]) -> Self:
        """Builds the validation problems' statuses. A validation is one visit of each of its problems."""
        places: dict[ProblemKey, int] = {}
        by_step = {}
        for step in sorted(step for step, counts in validations.items() if counts):
            counts = validations[step]
            by_step[step] = visits = np.zeros(len(counts), VISIT)
            visits["problem"] = [places.setdefault((count.source, count.problem), len(places)) for count in counts]
            visits["samples"] = [count.samples for count in counts]
            visits["right"] = [count.correct for count in counts]
        return cls(VAL, Visits(None, by_step, 0), list(places))

    @property
    def last(self) -> Snapshot:
        """Returns the counts of statuses at the latest step."""
        return self.snapshots[max(self.snapshots)]

    @cached_property
    def by_place(self) -> np.ndarray:
        """Returns each problem's latest status, in the order of the record's rows."""
        return self.record.statuses()

    def record_id(self, place: int) -> str:
        """Returns the hexadecimal id under which the record has the problem at this index."""
        return f"{self.record.rows['problem'][place]:016x}"

    def key(self, place: int) -> ProblemKey:
        """Returns the data source and the id of the problem at this index. The source is None in training."""
        return (None, self.record_id(place)) if self.keys is None else self.keys[place]

    def examples(self) -> Iterator[int]:
        """Yields the indices of a few problems of each status: those with the most evidence for it."""
        rows = self.record.rows
        for status in STATUSES:
            places = np.flatnonzero((self.by_place == status) & rows["in_data"])
            evidence = rows[_EVIDENCE.get(status, "visits")][places].astype(int)
            most = _DEAD_EXAMPLES if status is Status.NEVER_SOLVED else _EXAMPLES
            yield from places[np.argsort(-evidence, kind="stable")[:most]].tolist()

    def visited_once(self) -> int:
        """Returns how many problems have been visited exactly once."""
        rows = self.record.rows
        return int((rows["in_data"] & (rows["visits"] == 1)).sum())

    def too_few_to_show_forgetting(self) -> int:
        """Counts the solved problems with too few samples to be called forgotten, even after a fall from 100% to 0%."""
        rows = self.record.rows
        solved = rows["in_data"] & (rows["solved_visits"] > 0) & (self.by_place != Status.FORGOTTEN)
        if not solved.any():
            return 0
        samples, visits = (rows[name][solved].astype(int) for name in ("samples", "visits"))
        cases, counts = np.unique([samples, samples * (visits // 2) // visits], axis=1, return_counts=True)
        needed = log((self.last.problems - self.last.counts[Status.NEVER_SOLVED]) / FALSE_DISCOVERY_RATE)
        log_orders = np.array([lgamma(n + 1) - lgamma(k + 1) - lgamma(n - k + 1) for n, k in cases.T.tolist()])
        return int(counts[log_orders < needed].sum())


def evenly_spread(steps: Sequence[int], most: int) -> list[int]:
    """Returns at most `most` evenly spaced steps, with the first and the last among them."""
    return [steps[place] for place in np.linspace(0, len(steps) - 1, min(len(steps), most)).round().astype(int)]
