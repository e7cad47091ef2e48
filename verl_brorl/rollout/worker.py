"""The process that runs jobs: it generates, scores and stores their rows, and reports what became of each.

A rollout's own fault costs that rollout. Any other error is raised to the driver by `collect`.
"""

import asyncio
import traceback
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
import transfer_queue as tq
from omegaconf import DictConfig
from verl.experimental.agent_loop import AgentLoopOutput, AgentLoopWorker
from verl.experimental.agent_loop.agent_loop import DictConfigWrap, _agent_loop_registry
from verl.experimental.agent_loop.single_turn_agent_loop import SingleTurnAgentLoop

from verl_brorl.config import load_settings
from verl_brorl.rollout.client import RequestFailed, RolloutState, current_rollout, reliable_client
from verl_brorl.rollout.experts import Candidate, candidates, refusal
from verl_brorl.rollout.jobs import Job
from verl_brorl.rollout.results import Fault, checked_reward
from verl_brorl.rollout.scorer import Turn
from verl_brorl.rollout.scoring import ScorerClient
from verl_brorl.rollout.settling import Settler
from verl_brorl.rollout.single_turn import SharedPromptLoop
from verl_brorl.rollout.traces import TraceEncoder
from verl_brorl.rollout.trajectory import Trajectory, describe, store, token_fields
from verl_brorl.rows import TRAIN, Outcome

_STOCK_SINGLE_TURN = f"{SingleTurnAgentLoop.__module__}.{SingleTurnAgentLoop.__qualname__}"
_LONGEST_SILENCE_S = 5.0

RunLoop = Callable[[int], Awaitable[AgentLoopOutput | list[AgentLoopOutput] | None]]


@dataclass
class News:
    outcomes: list[tuple[str, Outcome]]  # of the jobs that ended, each with its group's uid
    generated: int  # rollouts, since the last news
    rested: dict[str, str] = field(default_factory=dict)  # the servers that keep failing, each with its last error


class RolloutWorker(AgentLoopWorker):
    def __init__(
        self, config: DictConfig, llm_client: Any, teacher_client: Any, scorers: list[Any], max_in_flight: int
    ) -> None:
        settings = load_settings(config)
        super().__init__(config, reliable_client(llm_client, settings.rollout.retries), teacher_client)
        tq.init()
        self._scorers = [ScorerClient(scorer) for scorer in scorers]
        self._scoring_calls = 0
        self._settler = Settler(config, settings)
        self._encoder = (
            TraceEncoder(self.tokenizer, self.model_config.generation_config) if settings.expert.key else None
        )
        self._single_turn: SharedPromptLoop | None = None
        self._slots = asyncio.Semaphore(max_in_flight)
        self._starting = asyncio.Lock()  # first come, first served: groups start in the order of their submission
        self._generating: dict[str, set[asyncio.Task[Any]]] = {}
        self._jobs: set[asyncio.Task[None]] = set()
        self._news, self._has_news = News([], 0), asyncio.Event()
        self._error: BaseException | None = None

    async def submit(self, jobs: list[Job]) -> None:
        for job in jobs:
            outcome = Outcome()
            generating = asyncio.create_task(self._generate(job, outcome))
            self._generating.setdefault(job.uid, set()).add(generating)
            task = asyncio.create_task(self._finish(job, outcome, generating))
            self._jobs.add(task)
            task.add_done_callback(self._jobs.discard)

    async def cancel(self, uids: list[str]) -> None:
        """Each job of these groups still reports, with no rows unless it was already writing them."""
        for uid in uids:
            for task in self._generating.get(uid, ()):
                task.cancel()

    async def is_idle(self, wait_s: float) -> bool:
        """Whether every request has left the servers, those of cancelled jobs too."""
        if self.llm_client.in_flight and wait_s:
            await asyncio.wait(self.llm_client.in_flight, timeout=wait_s)
        return not self.llm_client.in_flight

    async def collect(self) -> News:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._has_news.wait(), _LONGEST_SILENCE_S)
        if self._error:
            raise self._error
        self._has_news.clear()
        news, self._news = self._news, News([], 0)
        news.rested = self.llm_client.health.rested()
        return news

    async def _finish(self, job: Job, outcome: Outcome, generating: "asyncio.Task[list[Trajectory]]") -> None:
        try:
            await asyncio.wait([generating])
            self._generating[job.uid].discard(generating)
            if not self._generating[job.uid]:
                del self._generating[job.uid]
            if not generating.cancelled() and (fields := self._settler.settle(job, generating.result(), outcome)):
                await store(job.partition, outcome.rows, fields)
            self._news.outcomes.append((job.uid, outcome))
        except Exception as error:
            self._error = self._error or error
        self._has_news.set()

    async def _generate(self, job: Job, outcome: Outcome) -> list[Trajectory]:
        """The job's experts and rollouts, scored."""
        tasks: list[asyncio.Task[Trajectory | None]] = []

        async def start(numbers: range) -> None:
            for number in numbers:
                await self._slots.acquire()
                tasks.append(asyncio.create_task(self._roll_out(job, number, run_loop, outcome)))
                tasks[-1].add_done_callback(lambda _: self._slots.release())

        try:
            async with self._starting:
                try:
                    run_loop, unanswered = await self._prepare(job)
                except Exception:
                    for _ in job.rollouts:
                        outcome.lose("agent_loop", f"the prompt could not be built:\n{traceback.format_exc()}")
                    return []
                await start(job.rollouts[job.expert_places :])
            experts = []
            if job.expert_places:
                if unanswered is None:
                    # Only a user's own loop knows how it renders the prompt, so take it from a rollout.
                    siblings = [rollout for rollout in await asyncio.gather(*tasks) if rollout]
                    unanswered = siblings[0].unanswered if siblings else None
                experts = await self._experts(job, unanswered, outcome) if unanswered else []
                await start(job.rollouts[len(experts) : job.expert_places])
            rollouts = [rollout for rollout in await asyncio.gather(*tasks) if rollout]
        finally:
            for task in tasks:
                task.cancel()
        await self._score(job, rollouts)
        return experts + rollouts

    async def _prepare(self, job: Job) -> tuple[RunLoop, AgentLoopOutput | None]:
        """A function that runs one rollout, and the tokenised prompt if it is known beforehand."""
        config, prompt = self.rollout_config, dict(job.prompt)
        sampling = config if job.partition == TRAIN else config.val_kwargs
        params = {"temperature": sampling.temperature, "top_p": sampling.top_p, "top_k": sampling.top_k}
        if job.greedy:
            params = {"temperature": 0, "top_p": 1.0, "top_k": -1}
        params |= {"repetition_penalty": 1.0, "logprobs": config.calculate_log_probs}
        agent = prompt.pop("agent_name", None) or config.agent.default_agent_loop
        if _agent_loop_registry.get(agent, {}).get("_target_") == _STOCK_SINGLE_TURN and not config.trace.backend:
            loop = await self._single_turn_loop().for_prompt(prompt["raw_prompt"])
            return lambda number: loop.run(params, **prompt), loop.unanswered()
        trajectory = {"step": job.step, "sample_index": prompt.get("index"), "validate": job.partition != TRAIN}
        return lambda number: self._run_agent_loop(
            dict(params), trajectory | {"rollout_n": number}, agent_name=agent, trace=False, session_id=number, **prompt
        ), None

    def _single_turn_loop(self) -> SharedPromptLoop:
        # Built on first use, because it binds the running event loop.
        self._single_turn = self._single_turn or SharedPromptLoop(
            DictConfigWrap(self.config),
            self.llm_client,
            self.tokenizer,
            self.processor,
            self.dataset_cls,
            DictConfigWrap(self.config.data),
            self.hf_model_type,
        )
        return self._single_turn

    async def _agent_loop_postprocess(self, output: Any, validate: bool, **kwargs: Any) -> Any:
        """verl calls this for each rollout. Ours are scored and stored a job at a time."""
        return output

    async def _roll_out(self, job: Job, number: int, run_loop: RunLoop, outcome: Outcome) -> Trajectory | None:
        state = RolloutState(f"{job.partition}-{job.step}-{job.ordinal}-{number}")
        current_rollout.set(state)
        try:
            result = await run_loop(number)
            self._news.generated += 1
            outputs = result if isinstance(result, list) else [result] if result else []
            if not outputs or not all(output.response_ids for output in outputs):
                outcome.lose("agent_loop", "an agent loop returned no response")
                return None
            last = outputs[-1]
            await self._compute_teacher_logprobs(
                last, last.prompt_ids, last.response_ids, job.partition != TRAIN, job.prompt
            )
            return self._trajectory(job, number, outputs)
        except RequestFailed as error:
            outcome.lose("request", str(error))
        except (Exception, asyncio.CancelledError):
            if asyncio.current_task().cancelling():  # type: ignore[union-attr]
                raise  # by us, rather than a cancellation that escaped from the loop's own tasks
            outcome.lose("agent_loop", f"an agent loop failed:\n{traceback.format_exc()}")
        finally:
            outcome.retries += state.retries
        return None

    def _trajectory(self, job: Job, number: int, outputs: list[AgentLoopOutput]) -> Trajectory:
        first, last = outputs[0], outputs[-1]
        trajectory = Trajectory([], [], [])
        if job.expert_places:
            trajectory.unanswered = first.model_copy(update={"response_ids": [], "response_mask": []})
        for index, output in enumerate(outputs):
            fields = token_fields(output)
            if self.processor is not None:
                ids = fields["input_ids"]
                media = fields["multi_modal_inputs"] = self._compute_multi_modal_inputs(output, ids)
                fields["position_ids"] = self._compute_position_ids(ids[None], torch.ones_like(ids)[None], media)[0]
            trajectory.fields.append(fields)
            trajectory.rows.append(describe(f"{job.uid}_{number}_{index}", output, job.step, output is last))
            prompt_ids, response_ids = fields["prompts"].numpy(), fields["responses"].numpy()
            trajectory.turns.append(Turn(prompt_ids, response_ids, output.num_turns, output.extra_fields))
        if last.reward_score is not None:
            trajectory.reward = checked_reward(last.reward_score, last.extra_fields.get("reward_extra_info") or {})
        return trajectory

    async def _score(self, job: Job, trajectories: list[Trajectory]) -> None:
        unscored = {each.rows[0].position[0]: each for each in trajectories if each.reward is None}
        if unscored and self._scorers:
            self._scoring_calls += 1
            scorer = self._scorers[self._scoring_calls % len(self._scorers)]
            rewards = await scorer.score(job.prompt, {number: each.turns for number, each in unscored.items()})
            for number, trajectory in unscored.items():
                trajectory.reward = rewards[number]

    async def _experts(self, job: Job, unanswered: AgentLoopOutput, outcome: Outcome) -> list[Trajectory]:
        """The first traces that fit and earn a reward, up to the number of places."""
        assert self._encoder
        experts: list[Trajectory] = []
        refused: list[Fault] = []
        limit = self.rollout_config.response_length
        for candidate in candidates(self._encoder, unanswered.prompt_ids, job.expert_cell, job.teacher_cell, limit):
            if isinstance(candidate, Fault):
                refused.append(candidate)
                continue
            expert = self._expert(job, len(experts), unanswered, candidate)
            await self._score(job, [expert])
            if fault := refusal(expert.reward):
                refused.append(fault)
                continue
            experts.append(expert)
            if len(experts) == job.expert_places:
                break
        unfilled = job.expert_places - len(experts)
        outcome.experts.update(
            ["used"] * len(experts) + ([f.kind for f in refused] + ["missing"] * unfilled)[:unfilled]
        )
        outcome.expert_notes = {fault.kind: fault.cause for fault in refused}
        return experts

    def _expert(self, job: Job, number: int, unanswered: AgentLoopOutput, candidate: Candidate) -> Trajectory:
        length = len(candidate.token_ids)
        log_probs = candidate.teacher_log_probs or [0.0] * length
        answer: dict[str, Any] = {
            "response_ids": candidate.token_ids,
            "response_mask": [1] * length,
            "response_logprobs": log_probs if self.rollout_config.calculate_log_probs else None,
            "reward_score": None,
            "extra_fields": {"turn_scores": [], "tool_rewards": []},
        }
        expert = self._trajectory(job, number, [unanswered.model_copy(update=answer)])
        expert.rows[0].is_expert, expert.rows[0].has_teacher = True, candidate.teacher_log_probs is not None
        expert.fields[0]["response_mask"] = torch.zeros(length, dtype=torch.int64)
        return expert
