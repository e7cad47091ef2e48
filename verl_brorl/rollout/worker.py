"""The process that schedules jobs. It has each generated, scored and stored, and reports what became of it.

A rollout's own fault costs that rollout. Any other error is raised to the driver by `collect`.
"""

import asyncio
import time
import traceback
from contextlib import suppress
from typing import Any

import transfer_queue as tq
from omegaconf import DictConfig

from verl_brorl.config.derived import filter_metric, load_settings
from verl_brorl.rollout.experts import ExpertRows
from verl_brorl.rollout.generation import Generator
from verl_brorl.rollout.jobs import Job, WorkerReport
from verl_brorl.rollout.prefixes import Prefixes
from verl_brorl.rollout.scoring.client import RewardPool, Unfinished
from verl_brorl.rollout.servers.client import reliable_client
from verl_brorl.rollout.trajectories import RowFinalizer, SuccessFinder, Trajectory, store
from verl_brorl.rows import Outcome
from verl_brorl.text.traces import stop_token_ids

_LONGEST_SILENCE_S = 5.0


class RolloutWorker:
    def __init__(
        self, config: DictConfig, llm_client: Any, teacher_client: Any, reward_actors: list[Any], max_in_flight: int
    ) -> None:
        settings = load_settings(config)
        tq.init()
        self._client = reliable_client(llm_client, settings.rollout.retries)
        self._generator = Generator(config, self._client, teacher_client)
        tokenizer, context = self._generator.tokenizer, self._generator.context
        stop_ids = stop_token_ids(tokenizer, self._generator.model_config.generation_config)
        limit = config.actor_rollout_ref.rollout.response_length
        unfinished = Unfinished(tokenizer, stop_ids, limit, context, settings.cut_off_is_wrong)
        self._rewards = RewardPool(reward_actors, unfinished, filter_metric(config))
        self._experts = ExpertRows(self._generator, self._rewards) if settings.trains_on_experts else None
        self._prefixes = Prefixes(self._generator, self._rewards) if settings.expert.use == "prefix" else None
        self._successes = SuccessFinder(settings, tokenizer, stop_ids)
        self._finalizer = RowFinalizer(config, settings, context)
        self._slots = asyncio.Semaphore(max_in_flight)
        self._starting = asyncio.Lock()  # first come, first served: groups start in the order of their submission
        self._generating: dict[str, set[asyncio.Task[Any]]] = {}
        self._jobs: set[asyncio.Task[None]] = set()
        self._outcomes: list[tuple[str, Outcome]] = []
        self._awaiting_reward = 0  # the change since the last report
        self._has_report = asyncio.Event()
        self._error: BaseException | None = None

    async def submit(self, jobs: list[Job]) -> None:
        """Starts the jobs in the background, and returns at once."""
        for job in jobs:
            outcome = Outcome()
            generating = asyncio.create_task(self._generate(job, outcome))
            self._generating.setdefault(job.uid, set()).add(generating)
            task = asyncio.create_task(self._store_and_report(job, outcome, generating))
            self._jobs.add(task)
            task.add_done_callback(self._jobs.discard)

    async def cancel(self, uids: list[str]) -> None:
        """Cancels these groups' generation. Each job still reports, with no rows unless it was already writing them."""
        for uid in uids:
            for task in self._generating.get(uid, ()):
                task.cancel()

    async def is_idle(self, wait_s: float) -> bool:
        """Says whether all requests have left the servers, even cancelled ones, after waiting up to `wait_s`."""
        if self._client.in_flight and wait_s:
            await asyncio.wait(self._client.in_flight, timeout=wait_s)
        return not self._client.in_flight

    async def collect(self) -> WorkerReport:
        """Waits until a job ends or a few seconds pass, and returns what has happened since the last call."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._has_report.wait(), _LONGEST_SILENCE_S)
        if self._error:
            raise self._error
        self._has_report.clear()
        generated, rested = self._generator.take_counts(), self._client.health.rested()
        report = WorkerReport(self._outcomes, *generated, self._awaiting_reward, rested)
        self._outcomes, self._awaiting_reward = [], 0
        return report

    async def _store_and_report(self, job: Job, outcome: Outcome, generating: "asyncio.Task[list[Trajectory]]") -> None:
        """Waits for a job's trajectories, writes their rows to TransferQueue, and queues its outcome for `collect`."""
        try:
            await asyncio.wait([generating])
            self._generating[job.uid].discard(generating)
            if not self._generating[job.uid]:
                del self._generating[job.uid]
            if not generating.cancelled() and (fields := self._finalizer.finalize(job, generating.result(), outcome)):
                self._successes.add_first_success(job, generating.result(), outcome)
                await store(job.partition, outcome.rows, fields)
            self._outcomes.append((job.uid, outcome))
        except Exception as error:
            self._error = self._error or error
        self._has_report.set()

    async def _generate(self, job: Job, outcome: Outcome) -> list[Trajectory]:
        """Generates the job's rollouts, builds its experts, and returns them all scored."""
        tasks: list[asyncio.Task[Trajectory | None]] = []

        async def start(numbers: range) -> None:
            for number in numbers:
                await self._slots.acquire()
                tasks.append(asyncio.create_task(self._generator.roll_out(job, number, run_loop, outcome)))
                tasks[-1].add_done_callback(lambda _: self._slots.release())

        if self._prefixes and job.prefix_share:
            job.prefix = await self._prefixes.choose(job, outcome)
            if not job.prefix:
                return []
        try:
            async with self._starting:
                try:
                    run_loop, prompt_only_output = await self._generator.prepare(job)
                except Exception:
                    for _ in job.rollouts:
                        outcome.record_lost("agent_loop", f"the prompt could not be built:\n{traceback.format_exc()}")
                    return []
                await start(job.rollouts[job.expert_places :])
            experts = []
            if self._experts and job.expert_places:
                if prompt_only_output is None:
                    # Only a user's own loop knows how it renders the prompt, so take it from a rollout. A job that has
                    # none runs one for this alone.
                    if only_for_prompt := not tasks:
                        await start(job.rollouts[:1])
                    siblings = [rollout for rollout in await asyncio.gather(*tasks) if rollout]
                    prompt_only_output = siblings[0].prompt_only_output if siblings else None
                    if only_for_prompt:
                        tasks.clear()
                experts = (
                    await self._experts.build_experts(job, prompt_only_output, outcome) if prompt_only_output else []
                )
                if not job.experts_only:
                    await start(job.rollouts[len(experts) : job.expert_places])
            rollouts = [rollout for rollout in await asyncio.gather(*tasks) if rollout]
        finally:
            for task in tasks:
                task.cancel()
        await self._score(job, rollouts, outcome)
        return experts + rollouts

    async def _score(self, job: Job, rollouts: list[Trajectory], outcome: Outcome) -> None:
        """Has the rollouts scored, and records in `outcome` how long that took."""
        started = time.monotonic()
        self._awaiting_reward += len(rollouts)
        try:
            await self._rewards.score(job, rollouts)
        finally:
            self._awaiting_reward -= len(rollouts)
        if rollouts:
            outcome.reward_seconds.append(time.monotonic() - started)
