"""Each problem's history and status. A step costs time for its own visits only, however many problems there are."""

from collections.abc import Iterable
from enum import IntEnum
from math import lgamma, log
from typing import Any, NamedTuple, Self

import numpy as np

RECENT_VISITS = 4
# Of the problems that are called forgotten, chance is expected to account for at most this share.
FALSE_DISCOVERY_RATE = 0.01

COUNTS = ("samples", "right", "later_samples", "later_right")  # of a group's first round, and of the rest
# One without `samples` is a retry, which adds its later samples to its problem's latest visit.
VISIT = np.dtype([("problem", "u8"), *((name, "u4") for name in COUNTS)])
PROBLEM = np.dtype(
    [
        ("problem", "u8"),
        ("visits", "u4"),
        ("solved_visits", "u4"),
        ("streak", "i4"),
        ("first_success", "i4"),
        ("last_success", "i4"),
        ("prefix", "f4"),  # NaN until it has had one
        ("recent", "u4", (RECENT_VISITS, len(COUNTS))),  # the latest first
        ("samples", "u4"),  # these three count first rounds
        ("right", "u4"),
        ("failed_since", "u4"),  # the last visit with a success
        ("failed_at_first", "?"),
        ("in_data", "?"),  # training has met it since the data last changed
        ("grade", "u1"),  # its `Status`, or above SOMETIMES_SOLVED by the strength of the evidence of forgetting
    ]
)
_GRADES, _GRADES_A_HALVING = 256, 4
_WHOLE = 2**30  # rates are added up as integers, so that a resumed run has the same sum


class Status(IntEnum):
    NEVER_SOLVED = 0
    ALWAYS_SOLVED = 1  # at every visit, by at least one rollout
    NEWLY_SOLVED = 2  # at its latest visit, and not at its first
    SOMETIMES_SOLVED = 3
    FORGOTTEN = 4  # it has failed for longer than chance explains


class PromptHistory(NamedTuple):
    visits: int = 0
    streak: int = 0  # z after z visits in a row that were all right, and -z after z that were all wrong
    pass_rate: float | None = None  # over its recent visits
    first_success: int | None = None  # a step
    last_success: int | None = None
    prefix: float | None = None  # the share of a trace that its next prefix has, once it has had one


_UNKNOWN = PromptHistory()


def record_number(problem: str) -> int:
    """A problem's id is its prompt's, in hexadecimal, and for some a colon and its gold's."""
    prompt, _, gold = problem.partition(":")
    return int(prompt, 16) ^ int(gold or "0", 16)


def visits_of(counts: Iterable[tuple[str, int, int, int, int]]) -> np.ndarray:
    """From each visit's problem id and its `COUNTS`."""
    return np.array([(record_number(problem), *rest) for problem, *rest in counts], VISIT)


def with_copies_pooled(visits: np.ndarray) -> np.ndarray:
    """A step's groups of one problem are one visit, in the first one's place, since none came before another.

    Retries are pooled apart, and stand first, since they belong to earlier visits.
    """
    if (is_retry := visits["samples"] == 0).any():
        return np.concatenate([_pooled(visits[is_retry]), _pooled(visits[~is_retry])])
    return _pooled(visits)


def _pooled(visits: np.ndarray) -> np.ndarray:
    _, firsts, places = np.unique(visits["problem"], return_index=True, return_inverse=True)
    if len(firsts) == len(visits):
        return visits
    pooled = visits[firsts]
    for name in COUNTS:
        pooled[name] = np.bincount(places, visits[name])
    return pooled[np.argsort(firsts)]


def problem_ids(rows: np.ndarray) -> list[str]:
    return [f"{number:016x}" for number in rows["problem"].tolist()]


def pass_rate(samples: int, right: int, later_samples: int, later_right: int) -> float:
    """Of first rounds, which are a fair sample. It is 0 only if growth found nothing either."""
    return right / samples if right else later_right / (samples + later_samples)


class _Index:
    """From a problem's id to its row. Most are in sorted arrays, since a dictionary would outweigh the rows."""

    def __init__(self, ids: np.ndarray) -> None:
        self._rows = np.argsort(ids)
        self._ids, self._newest = ids[self._rows], dict[int, int]()

    def __len__(self) -> int:
        return len(self._ids) + len(self._newest)

    def find(self, number: int) -> int | None:
        place = self._ids.searchsorted(np.uint64(number))
        is_sorted = place < len(self._ids) and self._ids.item(place) == number
        return self._rows.item(place) if is_sorted else self._newest.get(number)

    def enter(self, ids: np.ndarray) -> np.ndarray:
        """Their rows. A new one gets the next."""
        rows, places = np.full(len(ids), -1), self._ids.searchsorted(ids).clip(max=len(self._ids) - 1)
        if len(self._ids):
            rows = np.where(self._ids[places] == ids, self._rows[places], -1)
        rows[rows < 0] = [self._newest.setdefault(number, len(self)) for number in ids[rows < 0].tolist()]
        return rows

    def is_untidy(self) -> bool:
        return len(self._newest) > len(self._ids) // 8


class PromptRecord:
    def __init__(self) -> None:
        self._table = np.zeros(0, PROBLEM)  # with spare rows at its end
        self._index = _Index(self._table["problem"])
        self._grades = np.zeros(_GRADES, np.int64)  # these two are of the problems in the data
        self._rates = 0

    @classmethod
    def of(cls, rows: np.ndarray) -> Self:
        """From the `rows` of another, which it takes over."""
        record = cls()
        record._table, record._index = rows, _Index(rows["problem"])
        for first in range(0, len(rows), 65_536):
            record._count(rows[first : first + 65_536], 1)
        return record

    @property
    def rows(self) -> np.ndarray:
        """A `PROBLEM` for each, in the order of their first visits."""
        return self._table[: len(self._index)]

    def history(self, problem: str) -> PromptHistory:
        if (place := self._index.find(record_number(problem))) is None:
            return _UNKNOWN
        row: Any = self._table.item(place)
        _, visits, solved, streak, first, last, prefix, recent = row[:8]
        rate = pass_rate(*map(sum, zip(*recent.tolist(), strict=True)))
        first, last = (first, last) if solved else (None, None)
        return PromptHistory(visits, streak, rate, first, last, prefix if prefix == prefix else None)

    def add(self, step: int, visits: np.ndarray, in_data: bool = True) -> np.ndarray:
        """Enters each `VISIT`, the retries first. Returns the indices of those that are new to the data."""
        is_retry = visits["samples"] == 0
        for retry in visits[is_retry & (visits["later_samples"] > 0)]:
            if (place := self._index.find(int(retry["problem"]))) is not None:  # a log may lack the visit's step
                rows = self._table[place : place + 1]
                self._count(rows, -1)
                _retry(rows[0], retry, step)
                self._count(rows, 1)
        return np.flatnonzero(~is_retry)[self._add_visits(step, visits[~is_retry], in_data)]

    def _add_visits(self, step: int, visits: np.ndarray, in_data: bool) -> np.ndarray:
        places = self._index.enter(visits["problem"])
        if len(self._index) > len(self._table):
            larger = np.zeros(len(self._index) * 5 // 4, PROBLEM)
            larger.view("u1")[: self._table.nbytes] = self._table.view("u1")
            self._table = larger
        waiting, firsts = np.arange(len(visits)), np.unique(places, return_index=True)[1]
        new = np.sort(firsts[~self._table["in_data"][places[firsts]]])
        while len(waiting):  # once, unless a problem comes several times
            rows = self._table.take(places[now := waiting[firsts]])
            self._count(rows, -1)
            _visit(rows, visits.take(now), step)
            rows["in_data"] |= in_data
            self._count(rows, 1)
            self._table.put(places[now], rows)
            waiting = np.delete(waiting, firsts)
            firsts = np.unique(places[waiting], return_index=True)[1]
        if self._index.is_untidy():
            self._index = _Index(self.rows["problem"])
        return new

    def set_prefix(self, problem: str, share: float) -> None:
        self._table["prefix"][self._row_of(problem)] = share

    def end_streak(self, problem: str) -> None:
        self._table["streak"][self._row_of(problem)] = 0

    def change_data(self) -> None:
        """Every history stays, but a problem counts in the figures only once training has met it again."""
        self._table["in_data"], self._grades[:], self._rates = False, 0, 0

    def counts(self) -> dict[Status, int]:
        """Of the problems in the data."""
        edges = [*range(Status.FORGOTTEN), self._forgotten_from()]
        return dict(zip(Status, np.add.reduceat(np.append(self._grades, 0), edges).tolist(), strict=True))

    def statuses(self) -> np.ndarray:
        """Of `rows`."""
        grades = self.rows["grade"].astype(int)
        return np.where(grades >= self._forgotten_from(), Status.FORGOTTEN, grades.clip(max=Status.SOMETIMES_SOLVED))

    def accuracy(self) -> float | None:
        """The mean of recent first rounds' pass rates, in which each problem in the data counts once."""
        return self._rates / _WHOLE / problems if (problems := int(self._grades.sum())) else None

    def _row_of(self, problem: str) -> int:
        if (row := self._index.find(record_number(problem))) is None:
            raise KeyError(problem)
        return row

    def _count(self, rows: np.ndarray, sign: int) -> None:
        counted = rows["in_data"]
        samples, right = rows["recent"][counted, :, :2].sum(1, dtype=np.int64).T
        self._grades += sign * np.bincount(rows["grade"][counted], minlength=_GRADES)
        self._rates += sign * int((right * _WHOLE // samples).sum())

    def _forgotten_from(self) -> int:
        """The lowest grade that passes Benjamini and Hochberg's rule, among all problems that were ever solved."""
        found = self._grades[::-1].cumsum()[::-1]
        chances = 0.5 ** ((np.arange(_GRADES) - Status.SOMETIMES_SOLVED) / _GRADES_A_HALVING)
        passes = (found > 0) & (chances < 1) & (chances * found[Status.ALWAYS_SOLVED] <= FALSE_DISCOVERY_RATE * found)
        return int(passes.argmax()) if passes.any() else _GRADES


def _visit(rows: np.ndarray, visits: np.ndarray, step: int) -> None:
    is_first, solved = rows["visits"] == 0, (visits["right"] > 0) | (visits["later_right"] > 0)
    rows["problem"] = visits["problem"]
    rows["prefix"][is_first] = np.nan
    rows["failed_at_first"] |= is_first & ~solved
    rows["first_success"][solved & (rows["solved_visits"] == 0)] = step
    rows["last_success"][solved] = step
    rows["visits"] += 1
    rows["solved_visits"] += solved
    direction = (visits["right"] == visits["samples"]).astype(int) - ~solved
    rows["streak"] = direction * (np.maximum(direction * rows["streak"], 0) + 1)
    rows["recent"][:, 1:] = rows["recent"][:, :-1]
    rows["recent"][:, 0] = np.column_stack([visits[name] for name in COUNTS])
    rows["samples"] += visits["samples"]
    rows["right"] += visits["right"]
    rows["failed_since"] = ~solved * (rows["failed_since"] + visits["samples"])
    rows["grade"] = np.select(
        [rows["solved_visits"] == 0, rows["solved_visits"] == rows["visits"], solved & rows["failed_at_first"]],
        [Status.NEVER_SOLVED, Status.ALWAYS_SOLVED, Status.NEWLY_SOLVED],
        Status.SOMETIMES_SOLVED,
    )
    failing = ~solved & (rows["right"] > 0)
    counts = zip(*(rows[name][failing].tolist() for name in ("samples", "right", "failed_since")), strict=True)
    rows["grade"][failing] = [_grade_of_failing(*each) for each in counts]


def _retry(row: np.void, retry: np.void, step: int) -> None:
    """A success makes the latest visit a solved one, as if its first group had held the retry's rollouts."""
    row["recent"][0, 2:] += np.array([retry["later_samples"], retry["later_right"]])
    if not retry["later_right"]:
        return
    row["last_success"] = step
    if row["failed_since"]:
        row["first_success"] = row["first_success"] if row["solved_visits"] else step
        row["solved_visits"] += 1
        row["failed_at_first"] &= row["visits"] > 1
        row["streak"] = row["failed_since"] = 0
        otherwise = Status.NEWLY_SOLVED if row["failed_at_first"] else Status.SOMETIMES_SOLVED
        row["grade"] = Status.ALWAYS_SOLVED if row["solved_visits"] == row["visits"] else otherwise


def _grade_of_failing(samples: int, right: int, failed: int) -> int:
    """By the chance C(samples - failed, right) / C(samples, right) that an unchanged model ends on such a run."""
    before = samples - failed
    log_chance = lgamma(before + 1) - lgamma(before - right + 1) - lgamma(samples + 1) + lgamma(samples - right + 1)
    return min(Status.SOMETIMES_SOLVED + int(-log_chance / log(2) * _GRADES_A_HALVING), _GRADES - 1)
