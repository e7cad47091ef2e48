"""The default plan: `brorl.grow` and `brorl.expert.when`. With neither, a group has one round.

A group's rounds follow from its own rewards and from a cap that is fixed at its start. They never follow from lengths
or from the order of finishing, so right rows stay fair draws from the policy's right answers, and wrong rows likewise.
"""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from verl_brorl.methods.plans import GroupPlan, Round
from verl_brorl.rows import Group
from verl_brorl.settings import Settings


class AdaptivePlan(GroupPlan):
    """A group with no right rollout gets an expert if one is waiting for that, and otherwise grows."""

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
        if self.settings.experts_wait and group.rounds == 1:
            return Round(0, experts=self.settings.expert.per_prompt)
        if self.settings.experts_wait and any(row.is_expert for row in group.outcome.rows):
            return None
        more = min(self.settings.grow.factor * group.size, group.cap) - group.size
        return Round(more) if more > 0 else None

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


def _was_rescued(group: Group) -> bool:
    right = [row for row in group.outcome.rollouts if row.correct]
    return bool(right) and all(row.is_later for row in right)
