"""What the watchdog watches in a run: its processes, and that it moves."""

import time
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayError
from transfer_queue import KVBatchMeta

from verl_brorl.training.checkpoints import Checkpoints
from verl_brorl.training.watchdog import Watchdog

# A pass of the model gives no sign of life. It gets extra time, at a rate far below that of any GPU.
_SLOWEST_TOKENS_A_SECOND = 100


class Supervision(Checkpoints):
    _model_pass_s = 0.0
    _last_movement: tuple[Any, float] = None, 0.0

    def init(self) -> None:
        self._watchdog = Watchdog(self._how_to_resume)
        for actor in ray.util.list_named_actors(all_namespaces=True):
            in_this_run = actor["namespace"] in ("transfer_queue", ray.get_runtime_context().namespace)
            if in_this_run and actor["name"].startswith(("TransferQueueController", "TransferQueueStorageUnit")):
                self._watchdog.watch(actor["name"], ray.get_actor(**actor))
        with self._watchdog.guarding():
            super().init()

    def fit(self, agent_loop_manager: Any) -> None:
        self.agent_loop_manager = agent_loop_manager
        for manager in self._rollout_server_managers():
            if manager.get_replicas():
                self._watchdog.watch(_balancer_name(manager, self.llm_server_manager), manager.global_load_balancer)
            for replica in manager.get_replicas():
                for part, server in enumerate(replica.servers):
                    name = f"rollout server {replica.server_address}{f' (part {part})' if part else ''}"
                    self._watchdog.watch(name, server)
        for rank, worker in enumerate(self.actor_rollout_wg.workers):
            self._watchdog.watch(f"the model worker of rank {rank}", worker, may_be_busy=True)
        with self._watchdog.guarding(self._find_stall):
            super().fit(agent_loop_manager)

    def _balance_batch(self, batch: KVBatchMeta, metrics: dict[str, Any], **kwargs: Any) -> KVBatchMeta:
        tokens_a_gpu = sum(tag["seq_len"] for tag in batch.tags) / self.actor_rollout_wg.world_size
        self._model_pass_s = tokens_a_gpu / _SLOWEST_TOKENS_A_SECOND
        return super()._balance_batch(batch, metrics, **kwargs)

    def _step_once(self, metrics: dict[str, Any], timing_raw: dict[str, float], sample_batch_size: int) -> KVBatchMeta:
        batch = super()._step_once(metrics, timing_raw, sample_batch_size)
        self._model_pass_s = 0.0
        return batch

    def _find_stall(self) -> str | None:
        # verl adds to its timings whenever a stage ends.
        state = self.global_steps, dict(getattr(self, "timing_raw", {})), self.agent_loop_manager.book.progress
        if state != self._last_movement[0]:
            self._last_movement = state, time.monotonic()
        limit, seconds = self.settings.rollout.silence_timeout_s, time.monotonic() - self._last_movement[1]
        if seconds <= limit + self._model_pass_s:
            return None
        findings = [f"{name} does not answer" for name in self._watchdog.unanswering()] + self._open_requests()
        if self._model_pass_s:
            findings.append("a pass of the model has not ended")
        return (
            f"Nothing has moved for {seconds:.0f} s in step {self.global_steps}: "
            f"{'; '.join(findings) or 'every process answers, and no server has a request'}. "
            f"If the run was only slow, raise brorl.rollout.silence_timeout_s={limit:g}."
        )

    def _open_requests(self) -> list[str]:
        loads: dict[str, int] = {}
        for manager in self._rollout_server_managers():
            with suppress(RayError):
                loads |= ray.get(manager.global_load_balancer.get_status.remote(), timeout=2)["servers"]
        return [f"rollout server {name} has {count} open requests" for name, count in loads.items() if count]


def _balancer_name(manager: Any, hybrid_manager: Any) -> str:
    return "the load balancer" if manager is hybrid_manager else "the load balancer of the separate servers"
