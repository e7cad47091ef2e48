"""Fills a job's places for experts with the prompt's traces, and records why any could not be used."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from verl.experimental.agent_loop import AgentLoopOutput

from verl_brorl.rollout.context import Context
from verl_brorl.rollout.generation import Generator
from verl_brorl.rollout.jobs import Job
from verl_brorl.rollout.results import Fault, Reward
from verl_brorl.rollout.reward_client import RewardPool
from verl_brorl.rollout.traces import TraceEncoder, are_log_probs, read_log_probs, read_traces
from verl_brorl.rollout.trajectory import Trajectory
from verl_brorl.rows import Outcome


@dataclass
class Candidate:
    token_ids: list[int]
    teacher_log_probs: list[float] | None


def candidates(
    encoder: TraceEncoder, prompt_ids: list[int], expert_cell: Any, teacher_cell: Any, limit: int, context: Context
) -> Iterator[Candidate | Fault]:
    """One entry for each trace in the cell. A trace is never cut: it would lose its answer."""
    for trace, teacher in zip_longest(read_traces(expert_cell), read_log_probs(teacher_cell)):
        if not trace:
            continue
        ids = encoder.encode(prompt_ids, trace)
        if len(ids) > context.room(len(prompt_ids)):
            yield Fault("beyond_context", f"{len(prompt_ids) + len(ids)} tokens with the prompt, and {context.setting}")
        elif len(ids) > limit:
            yield Fault("too_long", f"{len(ids)} tokens against a limit of {limit}")
        elif teacher is not None and len(teacher) != len(ids):
            yield Fault("bad_log_probs", f"{len(teacher)} values for {len(ids)} tokens")
        elif teacher is not None and not are_log_probs(teacher):
            yield Fault("bad_log_probs", "a value above 0, or not a number")
        else:
            yield Candidate(ids, None if teacher is None else list(teacher))


def _refusal(reward: Reward | Fault | None) -> Fault | None:
    """Why a scored trace may not be used, if there is a reason."""
    if not isinstance(reward, Reward):
        return Fault("unscored", reward.cause if reward else "")
    return None if reward.is_right else Fault("unrewarded", f"a score of {reward.score:g}")


class ExpertRows:
    def __init__(self, generator: Generator, rewards: RewardPool) -> None:
        self._generator, self._rewards, self._config = generator, rewards, generator.rollout_config
        self._encoder = TraceEncoder(generator.tokenizer, generator.model_config.generation_config)

    async def fill_places(self, job: Job, unanswered: AgentLoopOutput, outcome: Outcome) -> list[Trajectory]:
        """The first traces that fit and earn a reward, up to the number of places."""
        experts: list[Trajectory] = []
        refused: list[Fault] = []
        limits = self._config.response_length, self._generator.context
        for candidate in candidates(self._encoder, unanswered.prompt_ids, job.expert_cell, job.teacher_cell, *limits):
            if isinstance(candidate, Fault):
                refused.append(candidate)
                continue
            expert = self._expert(job, job.rollouts[len(experts)], unanswered, candidate)
            await self._rewards.score(job, [expert])
            if fault := _refusal(expert.reward):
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
            "response_logprobs": log_probs if self._config.calculate_log_probs else None,
            "reward_score": None,
            "extra_fields": {"turn_scores": [], "tool_rewards": []},
        }
        expert = self._generator.trajectory(job, number, [unanswered.model_copy(update=answer)])
        expert.rows[0].is_expert, expert.rows[0].has_teacher = True, candidate.teacher_log_probs is not None
        return expert
