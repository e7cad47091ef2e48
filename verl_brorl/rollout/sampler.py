"""What the samplers of all modes share: waiting with an eye on faults and progress, and validation."""

import logging
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

import transfer_queue as tq
from omegaconf import DictConfig
from transfer_queue import KVBatchMeta

from verl_brorl.config import filter_metric, scores_after_sampling
from verl_brorl.rollout import group_metrics
from verl_brorl.rollout.demand import KeepRate
from verl_brorl.rollout.groups import GroupBook
from verl_brorl.rows import VALIDATION, Group, StepReport

logger = logging.getLogger(__name__)

PROGRESS_INTERVAL_S = 30.0
_STEPS_TO_DOUBT_RIGHT_AT = 3


def batch_of(partition: str, groups: Sequence[Group]) -> KVBatchMeta:
    rows = [row for group in groups for row in sorted(group.outcome.rows, key=lambda row: row.position)]
    return KVBatchMeta([row.key for row in rows], [row.tag() for row in rows], partition)


class BaseSampler:
    def __init__(self, config: DictConfig, book: GroupBook) -> None:
        self.config, self.book, self.limits = config, book, book.settings.rollout
        self.validated: dict[str, Group] = {}
        self._filters = filter_metric(self.config) is not None
        self._keep_rate = KeepRate()
        self._judged: list[Group] = []  # since the last report
        self._counts: Counter[str] = Counter()
        self._steps_short = 0  # since the last right answer: those whose scores varied
        self._last_progress = time.monotonic(), 0

    def state_dict(self) -> dict[str, Any]:
        with self.book.lock:
            return asdict(self._keep_rate) | {"plans": {self.book.settings.plan: self.book.plan.state_dict()}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A plan that the checkpoint's run did not use starts afresh."""
        self._keep_rate = KeepRate(state["kept"], state["judged"])
        if plan_state := state.get("plans", {}).get(self.book.settings.plan):
            self.book.plan.load_state_dict(plan_state)

    def report_step(self) -> StepReport:
        with self.book.lock:
            of_plan = self.book.plan.observe(self._judged) or {}
        report = group_metrics.report(
            self._judged,
            n=self.config.actor_rollout_ref.rollout.n,
            with_experts=self.book.settings.expert.key is not None,
            scored=not scores_after_sampling(self.config),
        )
        report.metrics |= of_plan
        report.metrics |= {f"brorl/sampling/{name}": count for name, count in self._counts.items()}
        report.metrics["brorl/rollout/rested_replicas"] = self.book.count_rested()
        kept = [group for group in self._judged if self._is_kept(group)]
        report.metrics["brorl/sampling/distinct_prompts"] = group_metrics.count_distinct_prompts(
            kept, warn=self._filters
        )
        self._watch_grades()
        self._judged, self._counts = [], Counter()
        return report

    def _watch_grades(self) -> None:
        """A reward whose best is below 1, as a judge's often is, would otherwise look like a task that is too hard."""
        grades = set().union(*(group.outcome.grades for group in self._judged))
        any_right = any(row.correct for group in self._judged for row in group.outcome.rollouts)
        self._steps_short = 0 if any_right else self._steps_short + (len(grades) > 1)
        if self._steps_short == _STEPS_TO_DOUBT_RIGHT_AT and len(grades) > 1:
            logger.warning(
                "For %d steps the scores have varied, now from %g to %g, but none has reached brorl.right_at=%g, so "
                "every response counts as wrong. Set that key to the score of a right answer, or return acc.",
                *(self._steps_short, min(grades), max(grades), self.book.settings.right_at),
            )

    def validation_groups(self) -> Iterator[Group]:
        groups = self._groups_of(VALIDATION)
        planned = sum(group.size for group in groups)
        self._start_progress()
        for group in groups:
            while not group.done:
                self._wait("validation", groups, planned, f"of {len(groups)}")
            self.validated[group.uid] = self.book.groups.pop(group.uid)
            yield group
        tq.kv_clear(keys=[group.uid for group in groups], partition_id=VALIDATION)
        group_metrics.check_lost_rows(groups, planned, self.limits.max_lost_share)
        group_metrics.warn_of_lost_rows(groups)

    def _sample_validation(self) -> tuple[KVBatchMeta, dict[str, Any]]:
        return batch_of(VALIDATION, list(self.validation_groups())), {}

    def _groups_of(self, partition: str) -> list[Group]:
        return [group for group in self.book.groups.values() if group.partition == partition]

    def _is_kept(self, group: Group) -> bool:
        return group.is_usable and (not self._filters or group_metrics.is_informative(group.outcome.rows))

    def _start_progress(self) -> None:
        self._last_progress = time.monotonic(), self.book.generated

    def _wait(self, label: str, groups: Sequence[Group], planned: int, detail: str, timeout_s: float = 2.0) -> None:
        group_metrics.check_lost_rows(groups, planned, self.limits.max_lost_share)
        self.book.wait(timeout_s)
        since, generated = self._last_progress
        if (seconds := time.monotonic() - since) >= PROGRESS_INTERVAL_S:
            done, rate = sum(group.done for group in groups), (self.book.generated - generated) / seconds
            logger.info("%s: %d groups done %s, %.1f rollouts/s", label, done, detail, rate)
            self._start_progress()
