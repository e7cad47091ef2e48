"""What the trainer takes its groups from, in place of verl's replay buffer: one sampler for each kind of mode."""

import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

import transfer_queue as tq
from omegaconf import DictConfig
from transfer_queue import KVBatchMeta
from verl.trainer.ppo.v1.replay_buffer import DAPO_FILTERED_REWARD_COUNTS_KEY, ReplayBufferAsync

from verl_brorl.config.derived import filter_metric, scores_after_sampling
from verl_brorl.methods.prorl import KeepRate, groups_needed
from verl_brorl.rollout import group_metrics
from verl_brorl.rollout.groups import GroupTracker
from verl_brorl.rollout.paid_answers import PaidAnswers
from verl_brorl.rollout.progress import Progress
from verl_brorl.rows import TRAIN, VALIDATION, Group, Row, StepReport, iter_prompts, parse_key

logger = logging.getLogger(__name__)

_STEPS_TO_DOUBT_RIGHT_AT = 3
_ENDED = ("finished", "failure")  # statuses of a prompt in TransferQueue

_BUFFER_ARGUMENTS = (
    *("trainer_mode", "trainer_config", "max_off_policy_threshold", "max_off_policy_strategy", "sampler_kwargs"),
    *("poll_interval", "refill_fn", "filter_groups_metric", "sync_refill_failed_groups"),
)


def _to_batch_meta(partition: str, groups: Sequence[Group]) -> KVBatchMeta:
    """Returns the TransferQueue keys and tags of the groups' rows, group by group, as verl's batch."""
    rows = [row for group in groups for row in sorted(group.outcome.rows, key=lambda row: row.position)]
    return KVBatchMeta([row.key for row in rows], [row.tag() for row in rows], partition)


class BaseSampler:
    """What all modes share: waiting with an eye on faults and progress, and validation."""

    def __init__(self, config: DictConfig, tracker: GroupTracker) -> None:
        self.config, self.tracker, self.limits = config, tracker, tracker.settings.rollout
        self.validated: dict[str, Group] = {}
        self._filters = filter_metric(self.config) is not None
        self._keep_rate, self._paid_answers = KeepRate(), PaidAnswers()
        self._judged: list[Group] = []  # since the last report
        self._counts: Counter[str] = Counter()
        self._steps_without_right = 0  # only those count whose scores varied
        self._progress = {
            TRAIN: Progress(tracker, ends_with_last_group=tracker.settings.mode == "sync"),
            VALIDATION: Progress(tracker, ends_with_last_group=True),
        }
        self._waits: dict[str, float] = {}  # of this step, in `sync` mode
        self._step = 0
        self._warned_of_cuts: set[str] = set()

    def state_dict(self) -> dict[str, Any]:
        """Returns the filter's keep rate and the plan's state, for a checkpoint."""
        with self.tracker.lock:
            return asdict(self._keep_rate) | {"plans": {self.tracker.settings.plan: self.tracker.plan.state_dict()}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores the keep rate and the plan's state. A plan that the checkpoint's run did not use starts afresh."""
        self._keep_rate = KeepRate(state["kept"], state["judged"])
        if plan_state := state["plans"].get(self.tracker.settings.plan):
            self.tracker.plan.load_state_dict(plan_state)

    def report_step(self) -> StepReport:
        """Shows the step's groups to the plan, growth and the prompts' record, and returns their figures."""
        with self.tracker.lock:
            plan_metrics = self.tracker.plan.observe(self._judged) or {}
            growth_metrics = self.tracker.growth.plan_retries(self._judged, self.config.data.train_batch_size)
        scored = not scores_after_sampling(self.config)
        report = group_metrics.report(
            self._judged,
            n=self.config.actor_rollout_ref.rollout.n,
            with_experts=self.tracker.settings.expert.has_traces,
            scored=scored,
        )
        if self.tracker.settings.expert.use == "prefix":
            report.metrics |= group_metrics.prefix_metrics(self._judged)
        if scored:
            self.tracker.prompt_tracker.record_step(self._step, self._judged, report)
        report.metrics |= growth_metrics | dict(plan_metrics)
        report.metrics |= {f"brorl/sampling/{name}": count for name, count in self._counts.items()}
        report.metrics |= {f"brorl/wait_s/{name}": seconds for name, seconds in self._waits.items()}
        report.metrics["brorl/rollout/rested_replicas"] = self.tracker.take_rested_count()
        new = [group for group in self._judged if not group.is_retry]
        kept = [group for group in new if self._is_kept(group)]
        report.metrics["brorl/sampling/distinct_prompts"] = group_metrics.count_distinct_prompts(
            kept, warn=self._filters
        )
        report.metrics["brorl/rollout/cut_prompts"] = self._count_cut_prompts(new, "this step's")
        self._warn_if_right_at_is_too_high()
        self._paid_answers.warn_of_reward_hacking(self._judged)
        self._judged, self._counts = [], Counter()
        return report

    def _count_cut_prompts(self, groups: Sequence[Group], whose: str) -> int:
        """Returns how many prompts were truncated, and warns of that once in training and once in validation."""
        if (cut := sum(group.outcome.has_cut_prompt for group in groups)) and whose not in self._warned_of_cuts:
            self._warned_of_cuts.add(whose)
            logger.warning(
                "%d of %s %d prompts lost their start, since they are longer than %d tokens. Raise "
                "data.max_prompt_length, or drop such prompts with data.filter_overlong_prompts=true.",
                *(cut, whose, len(groups), self.config.actor_rollout_ref.rollout.prompt_length),
            )
        return cut

    def _warn_if_right_at_is_too_high(self) -> None:
        """Warns if scores have varied for several steps and none has counted as right.

        A reward whose best is below 1, as a judge's often is, would otherwise look like a task that is too hard.
        """
        grades = set().union(*(group.outcome.grades for group in self._judged))
        any_right = any(row.correct for group in self._judged for row in group.outcome.rollouts)
        if any_right:
            self._steps_without_right = 0
        elif len(grades) > 1:
            self._steps_without_right += 1
        if self._steps_without_right == _STEPS_TO_DOUBT_RIGHT_AT and len(grades) > 1:
            logger.warning(
                "For %d steps the scores have varied, now from %g to %g, but none has reached brorl.right_at=%g, so "
                "every response counts as wrong. Set that key to the score of a right answer, or return acc.",
                *(self._steps_without_right, min(grades), max(grades), self.tracker.settings.right_at),
            )

    def validation_groups(self) -> Iterator[Group]:
        """Yields each validation group, in order, as it finishes. At the end it checks for lost rollouts."""
        groups = self._groups_in(VALIDATION)
        planned = sum(group.size for group in groups)
        self._progress[VALIDATION].start()
        for group in groups:
            while not group.done:
                self._wait_and_log(VALIDATION, groups, planned)
            self.validated[group.uid] = self.tracker.groups.pop(group.uid)
            yield group
        tq.kv_clear(keys=[group.uid for group in groups], partition_id=VALIDATION)
        group_metrics.check_lost_rows(groups, planned, self.limits.max_lost_share)
        group_metrics.warn_of_lost_rows(groups)
        self._count_cut_prompts(groups, "validation's")

    def _sample_validation(self) -> tuple[KVBatchMeta, dict[str, Any]]:
        """Waits for all validation groups, and returns them as one batch with no metrics."""
        return _to_batch_meta(VALIDATION, list(self.validation_groups())), {}

    def _groups_in(self, partition: str) -> list[Group]:
        """Returns the tracked groups of training or of validation, in the order of their start."""
        return [group for group in self.tracker.groups.values() if group.partition == partition]

    def _new_groups(self) -> list[Group]:
        """Returns the training groups that count towards a batch. Retries come beside them."""
        return [group for group in self._groups_in(TRAIN) if not group.is_retry]

    def _is_kept(self, group: Group) -> bool:
        """Says whether the group is trained on: it has enough rows, and passes dynamic sampling if that is on."""
        return group.is_usable and (not self._filters or group_metrics.is_informative(group.outcome.rows))

    def _wait_and_log(
        self, partition: str, groups: Sequence[Group], planned: int, detail: str = "", timeout_s: float = 2.0
    ) -> None:
        """Waits until a job ends or the timeout passes, and logs progress. It raises if too many rows are lost."""
        group_metrics.check_lost_rows(groups, planned, self.limits.max_lost_share)
        self.tracker.wait(timeout_s)
        self._progress[partition].update(f"step {self._step}" if partition == TRAIN else "validation", groups, detail)


class SyncSampler(BaseSampler):
    """The sampler of `sync` mode. It starts a step's prompts, and leaves nothing running or stored but its batch."""

    def __init__(
        self,
        config: DictConfig,
        tracker: GroupTracker,
        stock_buffer: Any,
        cancel: Callable[[list[Group]], None],
        drain_servers: Callable[[], None],
    ) -> None:
        super().__init__(config, tracker)
        self._start_groups: Callable[[int], int] = stock_buffer.refill_fn
        self._refills = self._filters or stock_buffer.sync_refill_failed_groups
        self._cancel, self._drain_servers = cancel, drain_servers
        self._freed: set[str] = set()  # uids, in this step

    def sample(self, global_steps: int, partition_id: str, batch_size: int) -> tuple[KVBatchMeta, dict[str, Any]]:
        """Generates groups until `batch_size` are kept, and returns them with the kept retries, and metrics."""
        if partition_id != TRAIN:
            return self._sample_validation()
        self._step = global_steps
        retries = self._groups_in(TRAIN)  # the trainer has started them
        judged, verdicts = self._generate_groups(batch_size, retries)
        started = self._new_groups()
        surplus = started[len(judged) :]
        self._wait_for_cancelled(surplus)
        kept = [group for group, verdict in zip(judged, verdicts, strict=True) if verdict]
        dropped = [group for group, verdict in zip(judged, verdicts, strict=True) if not verdict]
        if not kept:
            raise RuntimeError("No group of this step has enough rows left to train on. See the lost rollouts above.")
        self._free_rows(dropped + surplus + [group for group in retries if not self._is_kept(group)])
        tq.kv_clear(keys=[self.tracker.groups.pop(group.uid).uid for group in started + retries], partition_id=TRAIN)
        self._freed.clear()
        self._judged += judged + retries
        self._keep_rate.update(verdicts)
        self._counts.update(started=len(started), kept=len(kept), cancelled=len(surplus))
        return _to_batch_meta(TRAIN, kept + list(filter(self._is_kept, retries))), _verl_buffer_metrics(
            dropped, surplus
        )

    def _generate_groups(self, wanted: int, retries: list[Group]) -> tuple[list[Group], list[bool | None]]:
        """Waits for the retries, and returns the new groups up to the one that completes the batch, with verdicts."""
        planned = wanted * self.config.actor_rollout_ref.rollout.n + sum(group.size for group in retries)
        groups: list[Group] = []
        verdicts: list[bool | None] = []
        self._progress[TRAIN].start()
        while True:
            verdicts = [
                self._is_kept(group) if verdict is None and group.done else verdict
                for group, verdict in zip(groups, verdicts, strict=True)
            ]
            self._free_rows([group for group, verdict in zip(groups, verdicts, strict=True) if verdict is False])
            if (needed := groups_needed(verdicts, wanted)) is not None:
                self._cancel(groups[needed:])
                groups, verdicts = groups[:needed], verdicts[:needed]
            elif count := self._groups_to_start(verdicts, wanted):
                self._start_groups(count)
                self._counts["rounds"] += 1
                groups, verdicts = self._new_groups(), verdicts + [None] * count
            if None not in verdicts and all(group.done for group in retries):
                break
            detail = f"{verdicts.count(True)} groups kept of the {wanted} needed" if self._refills else ""
            self._wait_and_log(TRAIN, groups + retries, planned, detail)
        self._waits = self._progress[TRAIN].wait_seconds()
        group_metrics.check_lost_rows(groups + retries, planned, self.limits.max_lost_share)
        if self._refills and needed is None:
            raise group_metrics.too_few_groups_error(
                groups, verdicts.count(True), wanted, self.limits.max_prompts_factor
            )
        return groups, verdicts

    def _free_rows(self, groups: list[Group]) -> None:
        """Deletes the groups' rows from TransferQueue, once. The metrics need only the numbers that the driver has."""
        groups = [group for group in groups if group.uid not in self._freed]
        self._freed.update(group.uid for group in groups)
        if keys := [row.key for group in groups for row in group.outcome.rows]:
            tq.kv_clear(keys=keys, partition_id=TRAIN)

    def _groups_to_start(self, verdicts: list[bool | None], wanted: int) -> int:
        """Returns how many more groups to start now, within `max_prompts_factor` where dropped ones are replaced."""
        if not self._refills:
            return wanted - len(verdicts)
        allowed = self.limits.max_prompts_factor * wanted - len(verdicts)
        return min(self._keep_rate.groups_to_start(verdicts, wanted), allowed)

    def _wait_for_cancelled(self, surplus: list[Group]) -> None:
        """Waits until the cancelled groups have ended and their requests have left the servers.

        verl puts the servers to sleep next, which waits for every request that they hold.
        """
        while not all(group.done for group in surplus):
            self.tracker.wait(1.0)
        if surplus:
            self._drain_servers()


def _verl_buffer_metrics(dropped: list[Group], surplus: list[Group]) -> dict[str, Any]:
    """Returns the counts of filtered, failed and surplus groups, under the names that verl's own buffer uses."""
    filtered = Counter(group.outcome.rows[0].filter_value for group in dropped if group.is_usable)
    metrics = {
        "training/filter_groups/evicted_samples": filtered.total(),
        "training/filter_groups/discarded_surplus_samples": len(surplus),
        "training/rollout_failure/evicted_samples": len(dropped) - filtered.total(),
        DAPO_FILTERED_REWARD_COUNTS_KEY: dict(filtered),
    }
    return {name: value for name, value in metrics.items() if value}


class AsyncSampler(BaseSampler, ReplayBufferAsync):
    """verl's own buffer, with its staleness rules, and our filter, limits and figures.

    A retry that has ended joins the next batch. verl neither counts it, nor replaces it with a new prompt.
    """

    def __init__(self, config: DictConfig, tracker: GroupTracker, stock_buffer: ReplayBufferAsync) -> None:
        BaseSampler.__init__(self, config, tracker)
        ReplayBufferAsync.__init__(self, **{name: getattr(stock_buffer, name) for name in _BUFFER_ARGUMENTS})
        self._batch_size = self.config.data.train_batch_size
        self._planned = self._batch_size * self.config.actor_rollout_ref.rollout.n
        self._listing_s = 0.0
        self._ended_retries: set[str] = set()  # the uids of those that are still in the queue

    def state_dict(self) -> dict[str, Any]:
        """Returns the base state, and the uids of the training groups that no step has reported yet."""
        return super().state_dict() | {"unreported": [group.uid for group in self._groups_in(TRAIN)]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores the base state, and rebuilds the ended but unreported groups from the queue that verl restored."""
        super().load_state_dict(state)
        tags = tq.kv_list(TRAIN).get(TRAIN, {})
        ended = {uid for uid in state.get("unreported", tags) if tags.get(uid, {}).get("status") in _ENDED}
        rows: dict[str, list[Row]] = {uid: [] for uid in sorted(ended)}
        for key, tag in tags.items():
            if not tag.get("is_prompt") and (uid := parse_key(key)[0]) in rows:
                rows[uid].append(Row.from_tag(key, tag))
        if rows:
            for prompt in iter_prompts(tq.kv_batch_get(keys=list(rows), partition_id=TRAIN)):
                self.tracker.restore(prompt, rows[prompt["uid"]])

    def sample(self, global_steps: int, partition_id: str, batch_size: int) -> tuple[KVBatchMeta, dict[str, Any]]:
        """Returns the next batch of finished groups, as verl's async buffer picks them, and metrics."""
        if partition_id != TRAIN:
            return self._sample_validation()
        self._step = global_steps
        self._progress[TRAIN].start()
        return ReplayBufferAsync.sample(self, global_steps=global_steps, partition_id=TRAIN, batch_size=batch_size)

    def _sync_metadata_from_transfer_queue(self) -> None:
        """Refreshes verl's view of the queue, and collects the groups that have ended, with the retries set apart.

        It raises if too many rows were lost, or too many groups dropped.
        """
        self.tracker.wait(0)
        start = time.monotonic()
        super()._sync_metadata_from_transfer_queue()
        self._listing_s = time.monotonic() - start
        published = self.finished_keys[TRAIN] | self.failure_keys[TRAIN]
        for group in self._groups_in(TRAIN):
            if group.uid in published:
                self._judged.append(self.tracker.groups.pop(group.uid))
                if not group.is_retry:
                    self._counts.update(started=1, kept=int(self._is_kept(group)))
        self._ended_retries = published & self.tracker.growth.retries.keys()
        self.finished_keys[TRAIN] -= self._ended_retries
        self.failure_keys[TRAIN] -= self._ended_retries
        group_metrics.check_lost_rows(self._judged, self._planned, self.limits.max_lost_share)
        if self._counts["started"] - self._counts["kept"] >= self.limits.max_prompts_factor * self._batch_size:
            new = [group for group in self._judged if not group.is_retry]
            raise group_metrics.too_few_groups_error(
                new, self._counts["kept"], self._batch_size, self.limits.max_prompts_factor
            )

    def _select_prompt_uids(
        self, partition_id: str, sampleable_keys: set[str], batch_size: int
    ) -> tuple[list[str], dict[str, dict], dict[str, int]]:
        """Selects a batch's groups as verl does, adds the ended retries that are kept, and clears the other retries."""
        kept = [group.uid for group in self._judged if group.uid in self._ended_retries and self._is_kept(group)]
        self._clear_groups(TRAIN, self._ended_retries.difference(kept))
        uids, *snapshots = super()._select_prompt_uids(partition_id, sampleable_keys, batch_size)
        return uids + kept, *snapshots

    def _dapo_filtered_keys(self, partition_id: str) -> tuple[set[str], Counter[float]]:
        """Returns the uids of the finished groups that dynamic sampling drops, and their count by filter value.

        It reads the tags, which hold the value from before the length term.
        """
        finished = defaultdict(list)
        if self._filters:
            for key, tag in self.partitions[partition_id].items():
                if (uid := parse_key(key)[0]) in self.finished_keys[partition_id]:
                    finished[uid].append(Row.from_tag(key, tag))
        dropped = {
            uid: rows[0].filter_value for uid, rows in finished.items() if not group_metrics.is_informative(rows)
        }
        return set(dropped), Counter(dropped.values())

    def _wait_for_next_poll(self, partition_id: str, last_debug_time: float) -> float:
        """Pauses between two polls of the queue, and logs progress."""
        # Listing a large queue keeps its controller from serving the workers' writes.
        time.sleep(3 * self._listing_s)
        groups = self._judged + self._groups_in(TRAIN)
        detail = f"{len(self.finished_keys[TRAIN])} groups ready"
        self._wait_and_log(TRAIN, groups, self._planned, detail, self.poll_interval)
        return last_debug_time
