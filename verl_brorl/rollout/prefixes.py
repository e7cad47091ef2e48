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
    """Cuts prefixes from traces. A trace need not be right, whole or short: only its continuations are judged."""

    def __init__(self, generator: Generator, rewards: RewardPool) -> None:
        self._generator, self._rewards = generator, rewards
        self._encoder = TraceEncoder(generator.tokenizer, generator.model_config.generation_config)

    async def choose(self, job: Job, outcome: Outcome) -> list[int]:
        """Returns the tokens of a prefix from the first usable trace, or none, and counts the reason in `outcome`.

        The data's traces come before the policy's own success.
        """
        refused: list[Fault] = []
        if not self._generator.is_single_turn(job):
            refused.append(Fault("not_single_turn", f"a row for {job.prompt.get('agent_name')}"))
        elif prompt_only_output := (await self._generator.prepare(job))[1]:
            data_traces, own_traces = self._tokenised_traces(job, prompt_only_output.prompt_ids)
            for trace in [*data_traces, *own_traces]:
                prefix = (
                    trace
                    if isinstance(trace, Fault)
                    else await self._cut_prefix(job, prompt_only_output, trace, outcome)
                )
                if not isinstance(prefix, Fault):
                    outcome.experts["used"] += 1
                    if len(refused) == len(data_traces):
                        outcome.own_traces += 1
                    return prefix
                refused.append(prefix)
        outcome.experts[refused[0].kind if refused else "missing"] += 1
        outcome.expert_notes = {fault.kind: fault.cause for fault in refused}
        return []

    def _tokenised_traces(self, job: Job, prompt_ids: list[int]) -> tuple[list[list[int] | Fault], list[list[int]]]:
        """Returns two lists of traces as tokens: the dataset's, and the policy's own kept success if it has one."""
        traces: list[list[int] | Fault] = [
            self._encoder.encode(prompt_ids, trace) if isinstance(trace, str) else Fault("no_tools", "a tool call")
            for trace in filter(None, read_traces(job.expert_cell, job.prompt.get("raw_prompt")))
        ]
        if not (own := job.own_success) or own.mask is not None:
            return traces, []
        if own.token_ids is None:
            return traces, [self._encoder.encode(prompt_ids, str(own.text))]
        return traces, [np.asarray(own.token_ids).tolist()]

    async def _cut_prefix(
        self, job: Job, prompt_only_output: AgentLoopOutput, trace: list[int], outcome: Outcome
    ) -> list[int] | Fault:
        """Returns the job's share of the trace's tokens, shortened until it gives no answer away, or else a fault."""
        generator, gold = self._generator, (job.prompt.get("reward_model") or {}).get("ground_truth")
        room = min(generator.rollout_config.response_length, generator.context.room(len(prompt_only_output.prompt_ids)))
        ids = list(takewhile(lambda token: token not in self._encoder.stop_ids, trace))
        whole = int(min(len(ids), room))  # so that a long trace leaves the rollouts room too
        length = min(max(1, int(job.prefix_share * whole)), whole - 1)
        length = min(length, tokens_before_answer(generator.tokenizer, ids, gold))
        while length > 0:  # the reward function may accept a form of the answer that we do not know
            answer: dict[str, Any] = {
                "response_ids": [*ids[:length], self._encoder.end_id],
                "response_mask": [1] * (length + 1),
                "extra_fields": {"turn_scores": [], "tool_rewards": []},
            }
            alone = generator.trajectory(job, job.rollouts[0], [prompt_only_output.model_copy(update=answer)])
            reward = await self._rewards.verdict(job, alone)
            if isinstance(reward, Fault):
                return Fault("unscored", reward.cause)
            if not reward.is_right:
                outcome.prefix_share = length / whole
                return ids[:length]
            length //= 2
        return Fault("gives_away", f"a trace that starts with {generator.tokenizer.decode(ids[:12])!r}")
