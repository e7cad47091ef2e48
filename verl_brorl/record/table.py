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
_GRADES, _GRADES_PER_HALVING = 256, 4
_RATE_SCALE = 2**30  # rates are added up as integers, so that a resumed run has the same sum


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


def problem_id_to_int(problem: str) -> int:
    """Returns a problem's hexadecimal id, `PROMPT` or `PROMPT:GOLD`, as the 64-bit integer that the record stores."""
    prompt, _, gold = problem.partition(":")
    return int(prompt, 16) ^ int(gold or "0", 16)


def make_visits(counts: Iterable[tuple[str, int, int, int, int]]) -> np.ndarray:
    """Returns a `VISIT` array from tuples of a problem's id and its four `COUNTS`."""
    return np.array([(problem_id_to_int(problem), *rest) for problem, *rest in counts], VISIT)


def pool_visits_by_problem(visits: np.ndarray) -> np.ndarray:
    """Adds up a step's groups of the same problem into one visit, in the first one's place.

    Retries are pooled apart, and stand first, since they belong to earlier visits.
    """
    if (is_retry := visits["samples"] == 0).any():
        return np.concatenate([_sum_by_problem(visits[is_retry]), _sum_by_problem(visits[~is_retry])])
    return _sum_by_problem(visits)


def _sum_by_problem(visits: np.ndarray) -> np.ndarray:
    """Returns one visit for each problem with its counts added up, in the order of first appearance."""
    _, firsts, places = np.unique(visits["problem"], return_index=True, return_inverse=True)
    if len(firsts) == len(visits):
        return visits
    pooled = visits[firsts]
    for name in COUNTS:
        pooled[name] = np.bincount(places, visits[name])
    return pooled[np.argsort(firsts)]


def problem_ids(rows: np.ndarray) -> list[str]:
    """Returns the `problem` field of each row as a hexadecimal id."""
    return [f"{number:016x}" for number in rows["problem"].tolist()]


def pass_rate(samples: int, right: int, later_samples: int, later_right: int) -> float:
    """Returns the pass rate of first rounds, which are a fair sample, or of all rollouts if those had no success."""
    return right / samples if right else later_right / (samples + later_samples)


class _Index:
    """Maps a problem's id to its row. Most ids are in sorted arrays, since a dictionary would outweigh the rows."""

    def __init__(self, ids: np.ndarray) -> None:
        self._rows = np.argsort(ids)
        self._ids, self._newest = ids[self._rows], dict[int, int]()

    def __len__(self) -> int:
        return len(self._ids) + len(self._newest)

    def find(self, number: int) -> int | None:
        """Returns the row of a problem's numeric id, or None if it has none."""
        place = self._ids.searchsorted(np.uint64(number))
        is_sorted = place < len(self._ids) and self._ids.item(place) == number
        return self._rows.item(place) if is_sorted else self._newest.get(number)

    def find_or_add(self, ids: np.ndarray) -> np.ndarray:
        """Returns the row of each id, giving each new id the next free row."""
        rows, places = np.full(len(ids), -1), self._ids.searchsorted(ids).clip(max=len(self._ids) - 1)
        if len(self._ids):
            rows = np.where(self._ids[places] == ids, self._rows[places], -1)
        rows[rows < 0] = [self._newest.setdefault(number, len(self)) for number in ids[rows < 0].tolist()]
        return rows

    def needs_rebuild(self) -> bool:
        """Returns whether so many ids wait outside the sorted arrays that the index should be built again."""
        return len(self._newest) > len(self._ids) // 8


class PromptRecord:
    """Each problem's visits, streak, pass rate and status over a run. A visit is a step's rollouts of one problem."""

    def __init__(self) -> None:
        self._table = np.zeros(0, PROBLEM)  # with spare rows at its end
        self._index = _Index(self._table["problem"])
        self._grade_counts = np.zeros(_GRADES, np.int64)  # a histogram of the problems in the data
        self._rate_sum = 0  # the sum of their pass rates, times _RATE_SCALE

    @classmethod
    def from_rows(cls, rows: np.ndarray) -> Self:
        """Returns a record that takes over these `rows`, such as a checkpoint's, without copying them."""
        record = cls()
        record._table, record._index = rows, _Index(rows["problem"])
        for first in range(0, len(rows), 65_536):
            record._update_totals(rows[first : first + 65_536], 1)
        return record

    @property
    def rows(self) -> np.ndarray:
        """Returns a `PROBLEM` row for each problem, in the order of their first visits."""
        return self._table[: len(self._index)]

    def history(self, problem: str) -> PromptHistory:
        """Returns a problem's visits, streak and recent pass rate, or an empty history if it has had no visit."""
        if (place := self._index.find(problem_id_to_int(problem))) is None:
            return _UNKNOWN
        row: Any = self._table.item(place)
        _, visits, solved, streak, first, last, prefix, recent = row[:8]
        rate = pass_rate(*map(sum, zip(*recent.tolist(), strict=True)))
        first, last = (first, last) if solved else (None, None)
        return PromptHistory(visits, streak, rate, first, last, prefix if prefix == prefix else None)

    def add(self, step: int, visits: np.ndarray, in_data: bool = True) -> np.ndarray:
        """Adds a step's `VISIT`s, retries first. Returns the indices of those whose problems are new to the data."""
        is_retry = visits["samples"] == 0
        for retry in visits[is_retry & (visits["later_samples"] > 0)]:
            if (place := self._index.find(int(retry["problem"]))) is not None:  # a log may lack the visit's step
                rows = self._table[place : place + 1]
                self._update_totals(rows, -1)
                _apply_retry(rows[0], retry, step)
                self._update_totals(rows, 1)
        return np.flatnonzero(~is_retry)[self._add_visits(step, visits[~is_retry], in_data)]

    def _add_visits(self, step: int, visits: np.ndarray, in_data: bool) -> np.ndarray:
        """Adds visits that are not retries, and returns the indices of those whose problems are new to the data."""
        places = self._index.find_or_add(visits["problem"])
        if len(self._index) > len(self._table):
            larger = np.zeros(len(self._index) * 5 // 4, PROBLEM)
            larger.view("u1")[: self._table.nbytes] = self._table.view("u1")
            self._table = larger
        waiting, firsts = np.arange(len(visits)), np.unique(places, return_index=True)[1]
        new = np.sort(firsts[~self._table["in_data"][places[firsts]]])
        while len(waiting):  # once, unless a problem comes several times
            rows = self._table.take(places[now := waiting[firsts]])
            self._update_totals(rows, -1)
            _apply_visits(rows, visits.take(now), step)
            rows["in_data"] |= in_data
            self._update_totals(rows, 1)
            self._table.put(places[now], rows)
            waiting = np.delete(waiting, firsts)
            firsts = np.unique(places[waiting], return_index=True)[1]
        if self._index.needs_rebuild():
            self._index = _Index(self.rows["problem"])
        return new

    def set_prefix(self, problem: str, share: float) -> None:
        """Stores the share of an expert's trace that the problem's next rollouts get as their prefix."""
        self._table["prefix"][self._row_index(problem)] = share

    def end_streak(self, problem: str) -> None:
        """Resets the problem's count of all-right or all-wrong visits in a row to 0."""
        self._table["streak"][self._row_index(problem)] = 0

    def change_data(self) -> None:
        """Marks that the training data has changed: histories stay, but a problem counts only once it is met again."""
        self._table["in_data"], self._grade_counts[:], self._rate_sum = False, 0, 0

    def counts(self) -> dict[Status, int]:
        """Returns how many of the problems in the data have each status."""
        edges = [*range(Status.FORGOTTEN), self._lowest_forgotten_grade()]
        return dict(zip(Status, np.add.reduceat(np.append(self._grade_counts, 0), edges).tolist(), strict=True))

    def statuses(self) -> np.ndarray:
        """Returns the `Status` of each of `rows`."""
        grades = self.rows["grade"].astype(int)
        return np.where(
            grades >= self._lowest_forgotten_grade(), Status.FORGOTTEN, grades.clip(max=Status.SOMETIMES_SOLVED)
        )

    def accuracy(self) -> float | None:
        """Returns the mean over the data's problems of their recent first rounds' pass rates, or None without any."""
        return self._rate_sum / _RATE_SCALE / problems if (problems := int(self._grade_counts.sum())) else None

    def _row_index(self, problem: str) -> int:
        if (row := self._index.find(problem_id_to_int(problem))) is None:
            raise KeyError(problem)
        return row

    def _update_totals(self, rows: np.ndarray, sign: int) -> None:
        """Adds the rows to the running histogram of grades and sum of pass rates, or with `sign` -1 removes them."""
        counted = rows["in_data"]
        samples, right = rows["recent"][counted, :, :2].sum(1, dtype=np.int64).T
        self._grade_counts += sign * np.bincount(rows["grade"][counted], minlength=_GRADES)
        self._rate_sum += sign * int((right * _RATE_SCALE // samples).sum())

    def _lowest_forgotten_grade(self) -> int:
        """Returns the lowest grade that counts as forgotten, by Benjamini-Hochberg over all problems ever solved."""
        at_least = self._grade_counts[::-1].cumsum()[::-1]
        chances = 0.5 ** ((np.arange(_GRADES) - Status.SOMETIMES_SOLVED) / _GRADES_PER_HALVING)
        ever_solved = at_least[Status.ALWAYS_SOLVED]
        passes = (at_least > 0) & (chances < 1) & (chances * ever_solved <= FALSE_DISCOVERY_RATE * at_least)
        return int(passes.argmax()) if passes.any() else _GRADES


def _apply_visits(rows: np.ndarray, visits: np.ndarray, step: int) -> None:
    """Updates each problem's row in place with its visit of this step: counts, streak, recent visits and grade."""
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
    rows["grade"][failing] = [_forgetting_grade(*each) for each in counts]


def _apply_retry(row: np.void, retry: np.void, step: int) -> None:
    """Adds a retry's rollouts to a problem's latest visit in place. A success makes that visit a solved one."""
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


def _forgetting_grade(samples: int, right: int, failed: int) -> int:
    """Returns the grade of a once-solved problem whose last `failed` samples were wrong: higher if that is less likely.

    An unchanged model ends on such a run with the chance C(samples - failed, right) / C(samples, right).
    """
    before = samples - failed
    log_chance = lgamma(before + 1) - lgamma(before - right + 1) - lgamma(samples + 1) + lgamma(samples - right + 1)
    return min(Status.SOMETIMES_SOLVED + int(-log_chance / log(2) * _GRADES_PER_HALVING), _GRADES - 1)
