"""How many rollouts and experts a training prompt gets: the seam, the default plan, and the ration of later rounds."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from verl_brorl.config.settings import Settings
from verl_brorl.rows import Group

MOST_BUDGETS = 3  # what later rounds may spend at once, as a multiple of brorl.grow.budget
_FIRST_PREFIX, _PREFIX_STEP = 1 / 2, 1 / 8  # shares of a trace


@dataclass(frozen=True)
class Round:
    """Rollouts that start together. Experts are offered the first places, and rollouts take those that none fills.

    A later round of size 0 adds experts alone: a place that none fills stays empty. A later round with a `prefix`
    continues that share of a trace, and is a group of its own. Without a usable trace it has no rollouts.
    """

    size: int
    experts: int = 0
    prefix: float = 0.0


class GroupPlan:
    """One round of `rollout.n`, experts included. A subclass may ask for more once it has seen the rewards."""

    def __init__(self, settings: Settings, n: int) -> None:
        self.settings, self.n = settings, n

    def next_round(self, group: Group) -> Round | None:
        """Asked at the group's start, and whenever a round has ended. None ends the group."""
        if group.rounds:
            return None
        expert = self.settings.expert
        return Round(group.n, min(expert.per_prompt, group.n - 1) if expert.key and expert.when == "always" else 0)

    def observe(self, groups: Sequence[Group]) -> Mapping[str, float] | None:
        """After each step, the groups that ended in it, whether or not the filter kept them. May return metrics."""
        return None

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint should hold, as JSON."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        pass


class AdaptivePlan(GroupPlan):
    """The default plan. A group with no right rollout gets an expert or a prefix if it can, and otherwise grows.

    A group's rounds follow from its own rewards and from a cap that is fixed at its start. They never follow from
    lengths or from the order of finishing, so right rows stay fair draws from the policy's right answers, and wrong
    rows likewise.
    """

    def __init__(self, settings: Settings, n: int) -> None:
        super().__init__(settings, n)
        self.cap = self._within_limits(0)

    def next_round(self, group: Group) -> Round | None:
        if not group.rounds:
            group.cap = int(self.cap)
            return super().next_round(group)
        rollouts = group.outcome.rollouts
        # A prompt whose rollouts mostly fail would lose ever more of them.
        if any(row.correct for row in rollouts) or len(rollouts) <= group.outcome.lost.total():
            return None
        if group.rounds == 1 and (with_trace := self._round_with_a_trace(group)):
            return with_trace
        if any(row.is_later and (row.is_expert or row.prefix_len) for row in group.outcome.rows):
            return None
        more = min(self.settings.grow.factor * group.size, group.cap) - group.size
        return Round(more) if more > 0 else None

    def _round_with_a_trace(self, group: Group) -> Round | None:
        expert = self.settings.expert
        data_waits = expert.key is not None and expert.when == "unsolved"
        if not (data_waits or group.own_success) or any(row.is_expert for row in group.outcome.rows):
            return None
        if expert.use == "whole":
            return Round(0, experts=expert.per_prompt if data_waits else 1)
        share = planned_prefix(group)
        return Round(group.n, prefix=share) if share else None

    def observe(self, groups: Sequence[Group]) -> Mapping[str, float] | None:
        """cap <- cap sqrt((1 + budget) / (1 + extra)), by at most a factor of 2 a step."""
        if self.settings.grow.max_n is None:
            return None
        metrics = {"brorl/grow/cap": self.cap}
        if first := sum(len(group.outcome.first_rollouts) for group in groups):
            extra = sum(len(group.outcome.rollouts) for group in groups) / first - 1
            metrics |= {"brorl/grow/extra_share": extra, "brorl/grow/rescued": fmean(map(_was_rescued, groups))}
            ratio = math.sqrt((1 + self.settings.grow.budget) / (1 + extra))
            # The ration hides how far a step would have overspent, but shows the size that it could afford.
            afforded = [group.size for group in groups if group.is_rationed]
            self.cap = self._within_limits(min([self.cap * min(max(ratio, 0.5), 2), *afforded]))
        return metrics

    def state_dict(self) -> dict[str, Any]:
        return {"cap": self.cap}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.cap = self._within_limits(state["cap"])

    def _within_limits(self, cap: float) -> float:
        """0 where groups do not grow."""
        return min(max(cap, 2 * self.n), self.settings.grow.max_n or 0)


def planned_prefix(group: Group) -> float:
    """Returns the share of a trace that the group's prefix has, if it gets one."""
    return _FIRST_PREFIX if group.history.prefix is None else group.history.prefix


def next_prefix(group: Group) -> float | None:
    """The share of a trace for the problem's next prefix, or None while it has never had one.

    It is longer after rollouts that were all wrong, and shorter after ones that were mostly right. Once it is gone,
    it comes back only if the model fails without it.
    """
    share, prefixed = planned_prefix(group), group.outcome.prefixed
    if group.history.prefix is None and not prefixed:
        return None
    judged = prefixed or group.outcome.rollouts
    if 2 * (right := sum(row.correct for row in judged)) > len(judged):
        # An early answer may have cut the prefix short of its share, and the next is to be shorter than that.
        used = math.ceil(group.outcome.prefix_share / _PREFIX_STEP) * _PREFIX_STEP if prefixed else share
        return max(min(share, used) - _PREFIX_STEP, 0.0)
    return min(share + _PREFIX_STEP, 1 - _PREFIX_STEP) if not right and (prefixed or not share) else share


def _was_rescued(group: Group) -> bool:
    right = [row for row in group.outcome.rollouts if row.correct]
    return bool(right) and all(row.is_later for row in right)


class Ration:
    """Holds the later rounds of groups that started together to a number of rollouts.

    Each round's rollouts are shared evenly among the groups that ask for that round, so a grant follows from rewards
    alone. A group waits only while the groups that are still running could change what it gets.
    """

    def __init__(self, uids: Iterable[str], rollouts: int) -> None:
        self._rollouts = rollouts
        self._grants: dict[str, list[int]] = {uid: [] for uid in uids}  # of each group's later rounds so far
        self._open = set(self._grants)
        self._asking: dict[str, int] = {}

    def ask(self, uid: str, size: int) -> None:
        self._asking[uid] = size

    def end(self, uid: str) -> None:
        self._open.remove(uid)

    def grants(self) -> list[tuple[str, int, bool]]:
        """The requests that can be answered now: the group, its rollouts, and whether it had asked for more.

        Only the earliest round that is not settled can be, since the next one shares what it leaves.
        """
        if not self._asking:
            return []
        number = min(len(self._grants[uid]) for uid in self._open)
        due = {uid for uid in self._open if len(self._grants[uid]) == number}
        takers = len(due) + sum(len(grants) > number for grants in self._grants.values())
        share = (self._rollouts - sum(sum(grants[:number]) for grants in self._grants.values())) // takers
        is_final = due <= self._asking.keys()
        answers = [
            (uid, min(size, share), share < size)
            for uid, size in self._asking.items()
            if uid in due and (is_final or size <= share)
        ]
        for uid, size, _ in answers:
            del self._asking[uid]
            self._grants[uid].append(size)
        return answers
