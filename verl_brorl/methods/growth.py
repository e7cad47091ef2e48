"""Growth: a prompt with no right rollout comes back in the next step, as a new and larger group. That is a retry.

A retry's size is fixed before it starts, so it is an ordinary on-policy group, and no group waits for another.
"""

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from verl_brorl.config.settings import GrowSettings
from verl_brorl.rows import Group

SMALLEST_RETRY = 2  # a group needs a baseline


@dataclass(frozen=True)
class Retry:
    """A prompt that comes back as a new group. Checkpoints store these fields by name."""

    prompt: Mapping[str, Any]  # the dataset's row
    earlier_rollouts: int  # that the prompt has had in this visit
    size: int
    has_started: bool = False


def retry_budget(settings: GrowSettings, prompts: int, n: int) -> int:
    """Returns the rollouts that a step may spend on retries, which are enough for one however small the batch is."""
    return max(round(settings.budget * prompts * n), n, SMALLEST_RETRY) if settings.max_n else 0


def divide_budget(limits: Sequence[int], least: int, budget: int) -> list[int]:
    """Divides a budget of rollouts evenly among the first prompts, as many as can get `least` or their limit.

    Returns a size for each of those prompts, and none is above its limit.
    """
    admitted, needed = 0, 0
    for limit in limits:
        needed += min(least, limit)
        if needed > budget:
            break
        admitted += 1
    sizes = [0] * admitted
    for served, index in enumerate(sorted(range(admitted), key=limits.__getitem__)):
        sizes[index] = min(limits[index], budget // (admitted - served))
        budget -= sizes[index]
    return sizes


class Growth:
    """The retries that have not been reported yet, by uid. Only the driver's main thread changes them."""

    def __init__(self, settings: GrowSettings, n: int) -> None:
        self._settings, self._n = settings, n
        self.retries: dict[str, Retry] = {}

    def start_retries(self) -> list[dict[str, Any]]:
        """Returns the prompts that the last step has planned, each with its uid, and marks them as started."""
        due = {uid: replace(retry, has_started=True) for uid, retry in self.retries.items() if not retry.has_started}
        self.retries |= due
        return [{**retry.prompt, "uid": uid} for uid, retry in due.items()]

    def plan_retries(self, groups: Sequence[Group], batch_size: int) -> dict[str, float]:
        """Plans the next step's retries from the groups that ended in this one, and returns this step's metrics."""
        for group in groups:
            self.retries.pop(group.uid, None)
        if self._settings.max_n is None:
            return {}
        failed = [group for group in groups if _needs_retry(group) and self._max_retry_size(group) >= SMALLEST_RETRY]
        # Equals stand in the order of their start, since that of their end would favour short responses.
        failed.sort(key=lambda group: (_rollouts_so_far(group), group.serial))
        budget = retry_budget(self._settings, batch_size, self._n)
        sizes = divide_budget(list(map(self._max_retry_size, failed)), max(self._n, SMALLEST_RETRY), budget)
        for group, size in zip(failed, sizes, strict=False):
            self.retries[str(uuid.uuid4())] = Retry(group.dataset_row, _rollouts_so_far(group), size)
        return _growth_metrics(groups) | {"brorl/grow/let_go": len(failed) - len(sizes)}

    def _max_retry_size(self, group: Group) -> int:
        """Returns the most rollouts that the prompt's next retry may have, under `grow.factor` and `grow.max_n`."""
        had = _rollouts_so_far(group)
        return min(max((self._settings.factor - 1) * had, SMALLEST_RETRY), (self._settings.max_n or 0) - had)


def _rollouts_so_far(group: Group) -> int:
    """Returns the rollouts that the prompt has had in this visit: this group's, and those of the groups it retries."""
    return group.earlier_rollouts + group.size


def _needs_retry(group: Group) -> bool:
    """Says whether no rollout was right, and no expert or prefix came to help."""
    was_helped = any(row.is_later and (row.is_expert or row.prefix_len) for row in group.outcome.rows)
    return group.outcome.is_all_wrong and not was_helped


def _was_rescued(group: Group) -> bool:
    """Says whether the group has right rollouts, and all of them came from a retry or a later round."""
    right = [row for row in group.outcome.rollouts if row.correct]
    return bool(right) and all(row.is_later for row in right)


def _growth_metrics(groups: Sequence[Group]) -> dict[str, float]:
    """Returns a step's `brorl/grow/` metrics: the retries, their extra rollouts, and the share of prompts rescued."""
    retried = sum(group.is_retry for group in groups)
    metrics: dict[str, float] = {"retried": retried, "cap": max(map(_rollouts_so_far, groups), default=0)}
    if first := sum(len(group.outcome.first_rollouts) for group in groups):
        metrics["extra_share"] = sum(len(group.outcome.rollouts) for group in groups) / first - 1
        metrics["rescued"] = sum(map(_was_rescued, groups)) / (len(groups) - retried)
    return {f"brorl/grow/{name}": value for name, value in metrics.items()}
