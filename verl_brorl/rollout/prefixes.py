"""Gives a job the prefix that its rollouts continue, or records why it has none."""

from itertools import takewhile
from typing import Any

import numpy as np
from verl.experimental.agent_loop import AgentLoopOutput

from verl_brorl.rollout.generation import Generator
from verl_brorl.rollout.jobs import Job
from verl_brorl.rollout.scoring.client import RewardPool
from verl_brorl.rollout.scoring.messages import Fault
from verl_brorl.rows import Outcome
from verl_brorl.text.prefixes import tokens_before_answer
from verl_brorl.text.traces import TraceEncoder, read_traces


class Prefixes:
    """A trace need not be right, whole or short enough. Only the rollouts that continue it are judged."""

    def __init__(self, generator: Generator, rewards: RewardPool) -> None:
        self._generator, self._rewards = generator, rewards
        self._encoder = TraceEncoder(generator.tokenizer, generator.model_config.generation_config)

    async def choose(self, job: Job, outcome: Outcome) -> list[int]:
        """From the first trace that has a usable start. The data's come before the run's own."""
        refused: list[Fault] = []
        if not self._generator.is_single_turn(job):
            refused.append(Fault("not_single_turn", f"a row for {job.prompt.get('agent_name')}"))
        elif unanswered := (await self._generator.prepare(job))[1]:
            of_data, own = self._traces(job, unanswered.prompt_ids)
            for trace in [*of_data, *own]:
                found = trace if isinstance(trace, Fault) else await self._start_of(job, unanswered, trace, outcome)
                if not isinstance(found, Fault):
                    outcome.experts["used"] += 1
                    outcome.own_traces += len(refused) == len(of_data)
                    return found
                refused.append(found)
        outcome.experts[refused[0].kind if refused else "missing"] += 1
        outcome.expert_notes = {fault.kind: fault.cause for fault in refused}
        return []

    def _traces(self, job: Job, prompt_ids: list[int]) -> tuple[list[list[int] | Fault], list[list[int]]]:
        """The tokens of the data's, and of the run's own."""
        traces: list[list[int] | Fault] = [
            self._encoder.encode(prompt_ids, trace) if isinstance(trace, str) else Fault("no_tools", "a tool call")
            for trace in filter(None, read_traces(job.expert_cell, job.prompt.get("raw_prompt")))
        ]
        if not (own := job.own_success) or own.mask is not None:
            return traces, []
        is_text = own.token_ids is None
        return traces, [
            self._encoder.encode(prompt_ids, str(own.text)) if is_text else np.asarray(own.token_ids).tolist()
        ]

    async def _start_of(
        self, job: Job, unanswered: AgentLoopOutput, trace: list[int], outcome: Outcome
    ) -> list[int] | Fault:
        generator, gold = self._generator, (job.prompt.get("reward_model") or {}).get("ground_truth")
        room = min(generator.rollout_config.response_length, generator.context.room(len(unanswered.prompt_ids)))
        ids = list(takewhile(lambda token: token not in self._encoder.stop_ids, trace))
        whole = int(min(len(ids), room))  # so that a long trace leaves the rollouts room too
        length = min(max(1, int(job.prefix_share * whole)), whole - 1)
        length = min(length, tokens_before_answer(generator.tokenizer, ids, gold))
        while length > 0:  # the reward function may accept a form of the answer that we do not know
            answer: dict[str, Any] = {"response_ids": [*ids[:length], self._encoder.end_id]}
            answer |= {"response_mask": [1] * (length + 1)}
            answer |= {"extra_fields": {"turn_scores": [], "tool_rewards": []}}
            alone = generator.trajectory(job, job.rollouts[0], [unanswered.model_copy(update=answer)])
            reward = await self._rewards.verdict(job, alone)
            if isinstance(reward, Fault):
                return Fault("unscored", reward.cause)
            if not reward.is_right:
                outcome.prefix_share = length / whole
                return ids[:length]
            length //= 2
        return Fault("gives_away", f"a trace that starts with {generator.tokenizer.decode(ids[:12])!r}")
