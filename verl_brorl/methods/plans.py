"""How many rollouts and experts a training prompt gets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from verl_brorl.rows import Group
from verl_brorl.settings import Settings


@dataclass(frozen=True)
class Round:
    """Rollouts that start together. Experts are offered the first places, and rollouts take those that none fills.

    A later round of size 0 adds experts alone: a place that none fills stays empty.
    """

    size: int
    experts: int = 0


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
