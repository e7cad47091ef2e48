"""How many rollouts and experts a training prompt gets: the base class of a plan, and the default plan."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from verl_brorl.config.settings import Settings
from verl_brorl.rows import Group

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
        """Returns the group's next round of rollouts and experts, or None to end the group.

        It is called at the group's start and whenever a round has ended, but never for a retry.
        """
        if group.rounds:
            return None
        expert = self.settings.expert
        return Round(group.n, min(expert.per_prompt, group.n - 1) if expert.key and expert.when == "always" else 0)

    def observe(self, groups: Sequence[Group]) -> Mapping[str, float] | None:
        """Receives the groups that ended in a step, whether or not the filter kept them. It may return metrics."""
        return None

    def state_dict(self) -> dict[str, Any]:
        """Returns what a checkpoint should hold, as JSON."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        pass


class AdaptivePlan(GroupPlan):
    """The default plan. A first round with no right rollout is followed by an expert or a prefix, if there is one.

    That follows from the group's rewards, and never from lengths or from the order of finishing, so right rows stay
    fair draws from the policy's right answers, and wrong rows likewise.
    """

    def next_round(self, group: Group) -> Round | None:
        """Returns the first round, then one with an expert or a prefix if that was all wrong, and then None."""
        if group.rounds != 1:
            return super().next_round(group)
        return self._expert_or_prefix_round(group) if group.outcome.is_all_wrong else None

    def _expert_or_prefix_round(self, group: Group) -> Round | None:
        """Returns a round that helps a failed group with experts or a prefix, or None if no trace is left to use."""
        expert = self.settings.expert
        has_waiting_expert = expert.key is not None and expert.when == "unsolved"
        if not (has_waiting_expert or group.own_success) or any(row.is_expert for row in group.outcome.rows):
            return None
        if expert.use == "whole":
            return Round(0, experts=expert.per_prompt if has_waiting_expert else 1)
        share = planned_prefix(group)
        return Round(group.n, prefix=share) if share else None


def planned_prefix(group: Group) -> float:
    """Returns the share of a trace that the group's prefix has, if it gets one."""
    return _FIRST_PREFIX if group.history.prefix is None else group.history.prefix


def next_prefix(group: Group) -> float | None:
    """Returns the share of a trace for the problem's next prefix, or None while it has never had one.

    It is longer after rollouts that were all wrong, and shorter after ones that were mostly right. Once it is gone,
    it comes back only if the model fails without it.
    """
    share, prefixed = planned_prefix(group), group.outcome.prefixed
    if group.history.prefix is None and not prefixed:
        return None
    judged = prefixed or group.outcome.rollouts
    right = sum(row.correct for row in judged)
    if 2 * right > len(judged):
        # An early answer may have cut the prefix short of its share, and the next is to be shorter than that.
        used = math.ceil(group.outcome.prefix_share / _PREFIX_STEP) * _PREFIX_STEP if prefixed else share
        return max(min(share, used) - _PREFIX_STEP, 0.0)
    if not right and (prefixed or not share):
        return min(share + _PREFIX_STEP, 1 - _PREFIX_STEP)
    return share
