"""Runs a job's agent loops, and turns what they return into trajectories."""

import asyncio
import copy
import re
import traceback
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any

import torch
from verl.experimental.agent_loop import AgentLoopOutput, AgentLoopWorker
from verl.experimental.agent_loop.agent_loop import DictConfigWrap, _agent_loop_registry
from verl.experimental.agent_loop.single_turn_agent_loop import SingleTurnAgentLoop

from verl_brorl.rollout.jobs import Job
from verl_brorl.rollout.scoring.messages import Turn, checked_reward
from verl_brorl.rollout.servers.client import RequestFailed, RolloutState, current_rollout
from verl_brorl.rollout.trajectories import Trajectory, build_row, token_fields
from verl_brorl.rows import TRAIN, Outcome
from verl_brorl.text.chat_tokens import builder_type, model_positions, rollout_context

_STOCK_SINGLE_TURN = f"{SingleTurnAgentLoop.__module__}.{SingleTurnAgentLoop.__qualname__}"
# verl's tool agent tells only the model of a call that has failed, in these words.
_TOOL_ERROR = re.compile("Error executing tool '|Unknown function '|Invalid JSON in arguments for '")

RunLoop = Callable[[int], Awaitable[AgentLoopOutput | list[AgentLoopOutput] | None]]


def loop_target(agent: str) -> Any:
    """Returns the agent loop class that verl has registered under this name, or its dotted path."""
    return _agent_loop_registry.get(agent, {}).get("_target_")


class SharedPromptLoop(SingleTurnAgentLoop):
    """verl's single-turn agent loop, with the work that a prompt's rollouts share done once.

    It is built once a worker. `for_prompt` gives a copy that any number of one prompt's rollouts may run at once.
    """

    _media: dict[str, Any]
    _media_features: dict[str, Any]
    _prompt_ids: list[int]
    prompt_is_whole: bool

    async def for_prompt(self, messages: Any) -> "SharedPromptLoop":
        """Returns a copy of this loop that holds the prompt's tokens and media, ready for all its rollouts."""
        loop, messages = copy.copy(self), list(messages)
        loop._media, loop._media_features = await super().process_multi_modal_info(messages), {}
        self._assert_mm_supported(bool(loop._media))
        loop._prompt_ids = await super(SharedPromptLoop, loop).ct_build_initial_tokens(
            messages, mm_inputs_out=loop._media_features, **loop._media
        )
        return loop

    def _cap_text_prompt_length(self, prompt_ids: list[int]) -> list[int]:
        """Truncates the prompt as verl does, and records whether it stayed whole."""
        kept = super()._cap_text_prompt_length(prompt_ids)
        self.prompt_is_whole = len(kept) == len(prompt_ids)
        return kept

    async def run_from_prefix(self, prefix: list[int], params: dict[str, Any], prompt: dict[str, Any]) -> Any:
        """Generates a response that starts with `prefix`, or returns None if the model adds nothing.

        The prefix is masked out of the loss, and counts towards the limit on length.
        """
        loop, prefix_len = copy.copy(self), len(prefix)
        loop._prompt_ids = self._prompt_ids + prefix
        output = await loop.run(params | {"max_tokens": self.response_length - prefix_len}, **prompt)
        if not output.response_ids:
            return None
        output.prompt_ids, output.response_ids = self._prompt_ids, prefix + output.response_ids
        output.response_mask = [0] * prefix_len + output.response_mask
        if output.response_logprobs:
            output.response_logprobs = [0.0] * prefix_len + output.response_logprobs
        return output

    def prompt_only_output(self) -> AgentLoopOutput:
        """Returns an output that holds the prompt's tokens and media, and an empty response."""
        return AgentLoopOutput(
            prompt_ids=self._prompt_ids,
            response_ids=[],
            response_mask=[],
            multi_modal_data=self._media,
            num_turns=2,
            metrics={},
        )

    async def process_multi_modal_info(self, messages: Any) -> dict[str, Any]:
        """Returns the media that `for_prompt` has already loaded."""
        return self._media

    async def ct_build_initial_tokens(self, messages: Any, *, mm_inputs_out: dict[str, Any], **media: Any) -> list[int]:
        """Returns the prompt's tokens that `for_prompt` has already built, and hands on its media's features."""
        mm_inputs_out.update(self._media_features)
        return self._prompt_ids

    async def ct_merge_assistant_token(self, prompt_ids: list[int], token_ids: list[int], *args: Any, **kw: Any) -> Any:
        """Appends the response's tokens to the prompt's as verl does, but without its trip through a thread pool."""
        merged = self.continuous_token_builder.merge_assistant_tokens(prompt_ids, token_ids)
        return merged, *self.continuous_token_builder.align_response_metadata(merged, *args, **kw)


class Generator(AgentLoopWorker):
    """verl's agent loop worker, changed to run single rollouts and to leave scoring and storing to its caller."""

    _single_turn: SharedPromptLoop | None = None
    hf_model_type: str | None  # verl hands it to every agent loop, which picks its builder of prompts by it

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.hf_model_type = builder_type(self.tokenizer, self.hf_model_type, self.processor)
        positions = model_positions(self.model_config.hf_config.to_dict())
        self.context = rollout_context(self.config.actor_rollout_ref.rollout, positions)
        self._generated, self._generated_tokens = Counter[str](), 0

    def take_counts(self) -> tuple[dict[str, int], int]:
        """Returns each group's rollouts since the last call, by uid, and the tokens of them all."""
        counts = dict(self._generated), self._generated_tokens
        self._generated, self._generated_tokens = Counter(), 0
        return counts

    def is_single_turn(self, job: Job) -> bool:
        """Says whether the job's prompt runs in verl's stock single-turn agent loop."""
        agent = job.prompt.get("agent_name") or self.rollout_config.agent.default_agent_loop
        return loop_target(agent) == _STOCK_SINGLE_TURN

    async def prepare(self, job: Job) -> tuple[RunLoop, AgentLoopOutput | None]:
        """Returns a function that runs one of the job's rollouts, and the tokenised prompt if it is known already."""
        config, prompt = self.rollout_config, dict(job.prompt)
        sampling = config if job.partition == TRAIN else config.val_kwargs
        params = {"temperature": sampling.temperature, "top_p": sampling.top_p, "top_k": sampling.top_k}
        if job.greedy:
            params = {"temperature": 0, "top_p": 1.0, "top_k": -1}
        params |= {"repetition_penalty": 1.0, "logprobs": config.calculate_log_probs}
        agent = prompt.pop("agent_name", None) or config.agent.default_agent_loop
        if self.is_single_turn(job) and (job.prefix_share or not config.trace.backend):
            loop = await self._single_turn_loop().for_prompt(prompt["raw_prompt"])
            job.prompt_is_whole = loop.prompt_is_whole
            if job.prefix:
                return lambda number: loop.run_from_prefix(job.prefix, params, prompt), loop.prompt_only_output()
            return lambda number: loop.run(params, **prompt), loop.prompt_only_output()
        trajectory = {"step": job.step, "sample_index": prompt.get("index"), "validate": job.partition != TRAIN}
        return lambda number: self._run_agent_loop(
            dict(params), trajectory | {"rollout_n": number}, agent_name=agent, trace=False, session_id=number, **prompt
        ), None

    def _single_turn_loop(self) -> SharedPromptLoop:
        """Returns the worker's one single-turn loop. It is built on first use, as it binds the running event loop."""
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
        """Returns the output unchanged, in place of verl's work on each rollout. Ours are scored a job at a time."""
        return output

    async def roll_out(self, job: Job, number: int, run_loop: RunLoop, outcome: Outcome) -> Trajectory | None:
        """Runs one rollout and returns it unscored. If it fails, counts it as lost in `outcome` and returns None."""
        state = RolloutState(f"{job.partition}-{job.step}-{job.ordinal}-{number}")
        current_rollout.set(state)
        try:
            result = await run_loop(number)
            self._generated[job.uid] += 1
            outputs = result if isinstance(result, list) else [result] if result else []
            if not outputs or not all(output.response_ids for output in outputs):
                outcome.record_lost("agent_loop", "an agent loop returned no response")
                return None
            # Another agent loop does not say whether it has cut a prompt that fills the limit.
            fills_limit = len(outputs[0].prompt_ids) == self.rollout_config.prompt_length
            outcome.has_cut_prompt |= fills_limit and not job.prompt_is_whole
            last = outputs[-1]
            await self._compute_teacher_logprobs(
                last, last.prompt_ids, last.response_ids, job.partition != TRAIN, job.prompt
            )
            trajectory = self.trajectory(job, number, outputs)
            self._generated_tokens += sum(row.loss_tokens for row in trajectory.rows)
            self._record_tool_stats(last, outcome)
            return trajectory
        except RequestFailed as error:
            outcome.record_lost("request", str(error))
        except (Exception, asyncio.CancelledError):
            if asyncio.current_task().cancelling():  # type: ignore[union-attr]
                raise  # the job was cancelled. Any other CancelledError is a fault of the agent loop
            outcome.record_lost("agent_loop", f"an agent loop failed:\n{traceback.format_exc()}")
        finally:
            outcome.retries += state.retries
        return None

    def _record_tool_stats(self, output: AgentLoopOutput, outcome: Outcome) -> None:
        """Adds a rollout's seconds in tools, and its number of failed tool calls, to `outcome`."""
        if output.metrics.tool_calls:
            outcome.tool_seconds.append(output.metrics.tool_calls)
            tool_tokens = [
                token for token, own in zip(output.response_ids, output.response_mask, strict=False) if not own
            ]
            outcome.tool_errors += len(_TOOL_ERROR.findall(self.tokenizer.decode(tool_tokens)))

    def trajectory(self, job: Job, number: int, outputs: list[AgentLoopOutput]) -> Trajectory:
        """Turns a rollout's outputs into a trajectory, with the images and positions that a multi-modal model needs."""
        trajectory = self.text_trajectory(job, number, outputs)
        if self.processor is None:
            return trajectory
        for output, fields in zip(outputs, trajectory.fields, strict=True):
            ids = fields["input_ids"]
            media = fields["multi_modal_inputs"] = self._compute_multi_modal_inputs(output, ids)
            fields["position_ids"] = self._compute_position_ids(ids[None], torch.ones_like(ids)[None], media)[0]
        return trajectory

    def text_trajectory(self, job: Job, number: int, outputs: list[AgentLoopOutput]) -> Trajectory:
        """Turns a rollout's outputs into a trajectory of tokens alone, which is enough to score it."""
        first, last = outputs[0], outputs[-1]
        trajectory = Trajectory([], [], [])
        if job.expert_places:
            trajectory.prompt_only_output = first.model_copy(update={"response_ids": [], "response_mask": []})
        for index, output in enumerate(outputs):
            fields = token_fields(output)
            trajectory.fields.append(fields)
            trajectory.rows.append(build_row(job.uid, number, index, output, job.step, output is last))
            trajectory.rows[-1].is_later, trajectory.rows[-1].prefix_len = job.is_later, len(job.prefix)
            tokens, start = fields["input_ids"].numpy(), len(output.prompt_ids)
            trajectory.turns.append(Turn(tokens[:start], tokens[start:], output.num_turns, output.extra_fields))
        if last.reward_score is not None:
            extras = last.extra_fields.get("reward_extra_info") or {}
            trajectory.reward = checked_reward(last.reward_score, extras, self.config.brorl.right_at)
        return trajectory
