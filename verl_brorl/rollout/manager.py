"""The rollout manager: it deals jobs to workers, and gathers their outcomes into groups."""

import heapq
import logging
import operator
import threading
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import ray
import transfer_queue as tq
from omegaconf import DictConfig
from ray.exceptions import RayActorError
from tensordict import TensorDict

from verl_brorl.config import load_settings
from verl_brorl.rollout.async_sampler import AsyncSampler
from verl_brorl.rollout.client import requests_admitted
from verl_brorl.rollout.jobs import Job, problem_id, prompts_of, split_into_jobs
from verl_brorl.rollout.scorer import Compressed, Scorer
from verl_brorl.rollout.sync_sampler import SyncSampler
from verl_brorl.rollout.worker import News, RolloutWorker
from verl_brorl.rows import TRAIN, VALIDATION, Group, Sampler

logger = logging.getLogger(__name__)

_UNBOUNDED = 1_000_000


def default_max_in_flight(rollout: Any, replicas: int) -> int:
    """Twice what the replicas decode at once, so that none waits for work, but no more than their actors admit."""
    return replicas * min(2 * rollout.max_num_seqs * rollout.data_parallel_size, requests_admitted(rollout))


class LargeNRolloutManager:
    """Meets verl's contract: rows go to TransferQueue, and then the prompt's status turns to finished or failure."""

    worker_class: type = RolloutWorker

    @classmethod
    def create(cls, **arguments: Any) -> "LargeNRolloutManager":
        return cls(**arguments)

    def __init__(
        self,
        config: DictConfig,
        llm_client: Any,
        teacher_client: Any = None,
        reward_loop_worker_handles: list[Any] | None = None,
    ) -> None:
        self.config, self.settings = config, load_settings(config)
        self.groups: dict[str, Group] = {}  # in the order of their start, until a sampler takes them
        self.generated = 0
        self.progress = 0  # rises whenever a rollout or a job ends
        self._rested: set[str] = set()
        rollout = config.actor_rollout_ref.rollout
        replicas = len(ray.get(llm_client._load_balancer.get_all_servers.remote()))
        in_flight = self.settings.rollout.max_in_flight or default_max_in_flight(rollout, replicas)
        count = min(rollout.agent.num_workers, in_flight)
        scorers = self._start_scorers(count, reward_loop_worker_handles)
        worker_class = ray.remote(self.worker_class)
        self._workers = [
            worker_class.options(scheduling_strategy="SPREAD").remote(
                config, llm_client, teacher_client, scorers[number::count], len(range(number, in_flight, count))
            )
            for number in range(count)
        ]
        ray.get([scorer.ready.remote() for scorer in scorers] + [worker.is_idle.remote(0) for worker in self._workers])
        self._load = [(0, number) for number in range(count)]  # a heap of the rollouts dealt to each worker
        self._open_jobs: Counter[str] = Counter()
        self._ordinals: Counter[tuple[str, int]] = Counter()
        self._changed = threading.Condition()
        self._has_changed = False
        self._error: Exception | None = None
        self._collector: threading.Thread | None = None

    def _start_scorers(self, workers: int, stock_workers: list[Any] | None) -> list[Any]:
        if stock_workers is None:  # a colocated reward model scores after sampling
            return []
        # Only verl's own reward workers know where a reward model is served.
        address = operator.attrgetter("reward_router_address")
        router = ray.get(stock_workers[0].__ray_call__.remote(address)) if stock_workers else None
        scorer_class = ray.remote(max_restarts=-1, max_concurrency=_UNBOUNDED, scheduling_strategy="SPREAD")(Scorer)
        config = Compressed(self.config)
        return [scorer_class.remote(config, router) for _ in range(max(workers, self.config.reward.num_workers))]

    def sampler(self, stock_buffer: Any, abort_requests: Callable[[], None]) -> Sampler:
        """The replacement of verl's replay buffer. `abort_requests` ends all that the servers are generating."""
        if self.settings.mode == "sync":
            return SyncSampler(self, stock_buffer, abort_requests)
        return AsyncSampler(self, stock_buffer)

    def generate_sequences(self, prompts: TensorDict) -> None:
        """Starts a group for each prompt, and returns at once."""
        rollout = self.config.actor_rollout_ref.rollout
        dealt: list[list[Job]] = [[] for _ in self._workers]
        with self._changed:
            for prompt in prompts_of(prompts):
                partition = VALIDATION if prompt.get("validate") else TRAIN
                n = int(prompt.get("__rollout_n__") or (rollout.n if partition == TRAIN else rollout.val_kwargs.n))
                uid, source = prompt["uid"], str(prompt.get("data_source", "unknown"))
                self.groups[uid] = Group(uid, partition, n, source, problem_id(prompt))
                step = partition, int(prompt["global_steps"])
                self._ordinals[step] += 1
                for job in split_into_jobs(prompt, partition, n, self._ordinals[step], self.settings.expert):
                    load, worker = self._load[0]
                    heapq.heapreplace(self._load, (load + len(job.rollouts), worker))
                    dealt[worker].append(job)
                    self._open_jobs[uid] += 1
            if self._collector is None:
                self._collector = threading.Thread(target=self._collect, name="brorl-collector", daemon=True)
                self._collector.start()
        self._call([worker.submit.remote(jobs) for worker, jobs in zip(self._workers, dealt, strict=True) if jobs])

    def cancel(self, groups: Iterable[Group]) -> None:
        """The groups end soon after. Their requests may still be in the servers: see `is_idle`."""
        if uids := [group.uid for group in groups if not group.done]:
            self._call([worker.cancel.remote(uids) for worker in self._workers])

    def is_idle(self, wait_s: float = 0) -> bool:
        return all(self._call([worker.is_idle.remote(wait_s) for worker in self._workers]))

    def wait(self, timeout_s: float) -> None:
        """Returns once a job has ended since the last call, or after the timeout. Raises what stopped a worker."""
        with self._changed:
            self._changed.wait_for(lambda: self._has_changed or self._error, timeout_s)
            self._has_changed = False
            if self._error:
                raise self._error

    def count_rested(self) -> int:
        """How many servers have been rested since the last call."""
        with self._changed:
            rested, self._rested = self._rested, set()
        return len(rested)

    @staticmethod
    def _call(calls: list[Any]) -> list[Any]:
        try:
            return ray.get(calls)
        except RayActorError as error:
            raise RuntimeError(
                "A rollout worker died, so its rollouts will never finish. If it ran out of memory, lower "
                f"brorl.rollout.max_in_flight. Ray says: {error}"
            ) from error

    def _collect(self) -> None:
        try:
            calls = {worker.collect.remote(): worker for worker in self._workers}
            while True:
                (ready,), _ = ray.wait(list(calls))
                worker = calls.pop(ready)
                (news,) = self._call([ready])
                calls[worker.collect.remote()] = worker
                self._record(news)
        except Exception as error:
            with self._changed:
                self._error = error
                self._changed.notify_all()

    def _record(self, news: News) -> None:
        ended = []
        with self._changed:
            self.generated += news.generated
            self.progress += news.generated + len(news.outcomes)
            for server in news.rested.keys() - self._rested:
                self._rested.add(server)
                logger.warning(
                    "Rollout server %s keeps failing, so it gets only probes until one passes. Its last error: %s",
                    *(server, news.rested[server]),
                )
            for uid, outcome in news.outcomes:
                self.groups[uid].outcome.add(outcome)
                self._open_jobs[uid] -= 1
                if not self._open_jobs[uid]:
                    del self._open_jobs[uid]
                    ended.append(self.groups[uid])
        for partition in {group.partition for group in ended}:
            groups = [group for group in ended if group.partition == partition]
            tags = [{"status": "finished" if group.is_usable else "failure"} for group in groups]
            tq.kv_batch_put(keys=[group.uid for group in groups], partition_id=partition, tags=tags)
        with self._changed:
            for group in ended:
                group.done = True
            if news.outcomes:
                self._has_changed = True
                self._changed.notify_all()
