"""The rollout manager: it starts the workers, and carries jobs to them and their reports to the tracker of groups."""

import operator
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import ray
import transfer_queue as tq
from omegaconf import DictConfig
from ray.exceptions import RayActorError
from tensordict import TensorDict

from verl_brorl.config.derived import load_settings
from verl_brorl.rollout.groups import GroupTracker
from verl_brorl.rollout.jobs import Job
from verl_brorl.rollout.samplers import AsyncSampler, SyncSampler
from verl_brorl.rollout.scoring.actor import Compressed, RewardActor
from verl_brorl.rollout.servers.batching import requests_admitted, requests_to_stay_busy
from verl_brorl.rollout.servers.client import count_servers
from verl_brorl.rollout.worker import RolloutWorker
from verl_brorl.rows import Group, GroupSampler, iter_prompts

_UNBOUNDED = 1_000_000


def default_max_in_flight(rollout: Any, replicas: int) -> int:
    """Returns the default limit on requests at once: enough to keep all replicas busy, if they admit as many."""
    return replicas * min(requests_to_stay_busy(rollout), requests_admitted(rollout))


class LargeNRolloutManager:
    """The manager under verl's contract: rows go to TransferQueue, then the prompt is marked finished or failure."""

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
        rollout = config.actor_rollout_ref.rollout
        self.tracker = GroupTracker(self.settings, rollout.n, rollout.val_kwargs.n, self._dispatch_jobs)
        replicas = count_servers(llm_client)
        in_flight = self.settings.rollout.max_in_flight or default_max_in_flight(rollout, replicas)
        # Each worker needs a reward actor of its own, and each of those a share of the calls.
        count = min(rollout.agent.num_workers, in_flight, self.settings.rollout.reward_concurrency or in_flight)
        actors = self._start_reward_actors(count, reward_loop_worker_handles)
        worker_class = ray.remote(self.worker_class)
        self._rollout_workers = [
            worker_class.options(scheduling_strategy="SPREAD").remote(
                config, llm_client, teacher_client, actors[number::count], len(range(number, in_flight, count))
            )
            for number in range(count)
        ]
        ray.get(
            [actor.ready.remote() for actor in actors] + [worker.is_idle.remote(0) for worker in self._rollout_workers]
        )
        self._assigned = [0] * count  # rollouts, to each worker
        self._submissions: list[Any] = []
        threading.Thread(target=self._collect_reports, name="brorl-collector", daemon=True).start()

    def _start_reward_actors(self, workers: int, stock_workers: list[Any] | None) -> list[Any]:
        """Starts the actors that run the reward function, and returns them. A colocated reward model needs none."""
        if stock_workers is None:  # a colocated reward model scores after sampling
            return []
        # Only verl's own reward workers know where a reward model is served.
        address = operator.attrgetter("reward_router_address")
        router = ray.get(stock_workers[0].__ray_call__.remote(address)) if stock_workers else None
        actor_class = ray.remote(max_restarts=-1, max_concurrency=_UNBOUNDED, scheduling_strategy="SPREAD")(RewardActor)
        config = Compressed(self.config)
        count, calls = max(workers, self.config.reward.num_workers), self.settings.rollout.reward_concurrency
        # Under a limit on calls, more actors than workers would only leave some shares idle.
        shares = [len(range(number, calls, workers)) for number in range(workers)] if calls else [None] * count
        return [actor_class.remote(config, router, share) for share in shares]

    def sampler(self, stock_buffer: Any, abort_requests: Callable[[], None]) -> GroupSampler:
        """Returns what replaces verl's replay buffer. `abort_requests` ends all that the servers are generating."""
        if self.settings.mode == "sync":
            return SyncSampler(
                self.config, self.tracker, stock_buffer, self.cancel, partial(self._drain_servers, abort_requests)
            )
        return AsyncSampler(self.config, self.tracker, stock_buffer)

    def generate_sequences(self, prompts: TensorDict) -> None:
        """Starts a group for each prompt, and returns at once."""
        self.tracker.open(iter_prompts(prompts))
        self._await_submissions()

    def _dispatch_jobs(self, jobs: list[Job]) -> None:
        """Submits each job to the worker that has had the fewest rollouts, without waiting."""
        shares: defaultdict[int, list[Job]] = defaultdict(list)
        for job in jobs:
            number = self._assigned.index(min(self._assigned))
            self._assigned[number] += len(job.rollouts)
            shares[number].append(job)
        self._submissions += [self._rollout_workers[number].submit.remote(share) for number, share in shares.items()]

    def _await_submissions(self) -> None:
        """Waits until the workers have accepted their jobs. `_dispatch_jobs` cannot, since it holds the lock."""
        with self.tracker.lock:
            submissions, self._submissions = self._submissions, []
        self._get_results(submissions)

    def cancel(self, groups: Iterable[Group]) -> None:
        """Cancels the groups' jobs, which end soon. Their requests may still be in the servers: see `is_idle`."""
        if uids := self.tracker.cancel(groups):
            self._get_results([worker.cancel.remote(uids) for worker in self._rollout_workers])

    def is_idle(self, wait_s: float = 0) -> bool:
        """Says whether no worker has a request in the servers, after waiting up to `wait_s` for that."""
        return all(self._get_results([worker.is_idle.remote(wait_s) for worker in self._rollout_workers]))

    def _drain_servers(self, abort_requests: Callable[[], None]) -> None:
        """Aborts the servers' requests until none is left."""
        wait_s = 0.0
        while not self.is_idle(wait_s):
            abort_requests()  # repeated, since a request may reach a server after an abort
            wait_s = 0.5

    @staticmethod
    def _get_results(calls: list[Any]) -> list[Any]:
        """Returns the results of Ray calls to the workers, and raises a clear error if a worker has died."""
        try:
            return ray.get(calls)
        except RayActorError as error:
            raise RuntimeError(
                "A rollout worker died, so its rollouts will never finish. If it ran out of memory, lower "
                f"brorl.rollout.max_in_flight. Ray says: {error}"
            ) from error

    def _collect_reports(self) -> None:
        """Passes the workers' reports to the tracker for ever, in its own thread. An error goes to the tracker too."""
        try:
            calls = {worker.collect.remote(): worker for worker in self._rollout_workers}
            while True:
                (ready,), _ = ray.wait(list(calls))
                worker = calls.pop(ready)
                (report,) = self._get_results([ready])
                calls[worker.collect.remote()] = worker
                self.tracker.record(report, _publish_statuses)
                self._await_submissions()
        except Exception as error:
            self.tracker.fail(error)


def _publish_statuses(ended: list[Group]) -> None:
    """Marks each ended group's prompt in TransferQueue as finished, or as a failure if too few rows are left."""
    for partition in {group.partition for group in ended}:
        groups = [group for group in ended if group.partition == partition]
        tags = [{"status": "finished" if group.is_usable else "failure"} for group in groups]
        tq.kv_batch_put(keys=[group.uid for group in groups], partition_id=partition, tags=tags)
