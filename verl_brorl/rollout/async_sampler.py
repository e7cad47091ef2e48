"""The sampler of the async modes: verl's own buffer, with its staleness rules, and our filter, limits and figures."""

import time
from collections import Counter, defaultdict
from typing import Any

from omegaconf import DictConfig
from transfer_queue import KVBatchMeta
from verl.trainer.ppo.v1.replay_buffer import ReplayBufferAsync

from verl_brorl.rollout import group_metrics
from verl_brorl.rollout.groups import GroupBook
from verl_brorl.rollout.sampler import BaseSampler
from verl_brorl.rows import TRAIN, Row, parse_key

_BUFFER_ARGUMENTS = (
    *("trainer_mode", "trainer_config", "max_off_policy_threshold", "max_off_policy_strategy", "sampler_kwargs"),
    *("poll_interval", "refill_fn", "filter_groups_metric", "sync_refill_failed_groups"),
)


class AsyncSampler(BaseSampler, ReplayBufferAsync):
    def __init__(self, config: DictConfig, book: GroupBook, stock_buffer: ReplayBufferAsync) -> None:
        BaseSampler.__init__(self, config, book)
        ReplayBufferAsync.__init__(self, **{name: getattr(stock_buffer, name) for name in _BUFFER_ARGUMENTS})
        self._batch_size = self.config.data.train_batch_size
        self._planned = self._batch_size * self.config.actor_rollout_ref.rollout.n
        self._listing_s = 0.0
        self._step = 0

    def sample(self, global_steps: int, partition_id: str, batch_size: int) -> tuple[KVBatchMeta, dict[str, Any]]:
        if partition_id != TRAIN:
            return self._sample_validation()
        self._step = global_steps
        self._start_progress()
        return ReplayBufferAsync.sample(self, global_steps=global_steps, partition_id=TRAIN, batch_size=batch_size)

    def _sync_metadata_from_transfer_queue(self) -> None:
        self.book.wait(0)
        start = time.monotonic()
        super()._sync_metadata_from_transfer_queue()
        self._listing_s = time.monotonic() - start
        published = self.finished_keys[TRAIN] | self.failure_keys[TRAIN]
        for group in self._groups_of(TRAIN):
            if group.uid in published:
                self._judged.append(self.book.groups.pop(group.uid))
                self._counts.update(started=1, kept=int(self._is_kept(group)))
        group_metrics.check_lost_rows(self._judged, self._planned, self.limits.max_lost_share)
        if self._counts["started"] - self._counts["kept"] >= self.limits.max_prompts_factor * self._batch_size:
            raise group_metrics.nothing_found(
                self._judged, self._counts["kept"], self._batch_size, self.limits.max_prompts_factor
            )

    def _dapo_filtered_keys(self, partition_id: str) -> tuple[set[str], Counter[float]]:
        """From the tags, which hold the value from before the length term."""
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
        # Listing a large queue keeps its controller from serving the workers' writes.
        time.sleep(3 * self._listing_s)
        groups = self._judged + self._groups_of(TRAIN)
        detail = f"of {len(groups)}, {self._counts['kept']} kept"
        self._wait(f"step {self._step}", groups, self._planned, detail, self.poll_interval)
        return last_debug_time
