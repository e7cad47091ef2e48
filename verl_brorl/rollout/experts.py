"""Fills a job's slots for experts with the prompt's traces, and records why any could not be used."""

from collections.abc import AsyncIterator, Sized
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import zip_longest
from typing import Any

from hydra.utils import get_object
from verl.experimental.agent_loop import AgentLoopOutput
from verl.experimental.agent_loop.tool_agent_loop import ToolAgentLoop
from verl.experimental.agent_loop.tool_parser import ToolParser

from verl_brorl.record.successes import Success
from verl_brorl.rewards.thinking import is_still_thinking
from verl_brorl.rollout.generation import Generator, loop_target
from verl_brorl.rollout.jobs import Job
from verl_brorl.rollout.scoring.client import RewardPool
from verl_brorl.rollout.scoring.messages import Fault, Reward
from verl_brorl.rollout.trajectories import Trajectory
from verl_brorl.rows import Outcome
from verl_brorl.text.chat_tokens import Context, prompt_builder
from verl_brorl.text.traces import (
    Replay,
    TraceEncoder,
    Unreplayable,
    align_log_probs,
    are_log_probs,
    read_log_probs,
    read_traces,
    shortened,
)
from verl_brorl.text.turns import Call, Step, Trace, Turns


class ToolExperts:
    """Holds a trace to what the row's agent loop allows: its tools, its parser of calls and its limits.

    No tool is run: the trace says what each returned.
    """

    def __init__(self, generator: Generator, encoder: TraceEncoder) -> None:
        self._generator, self._encoder, self._settings = generator, encoder, generator.rollout_config.multi_turn

    @cached_property
    def _prompt_builder(self) -> Any:
        """Returns verl's builder that merges turns into tokens under the chat template, as an agent loop has it."""
        generator = self._generator
        options = generator.config.data.get("apply_chat_template_kwargs") or {}
        return prompt_builder(generator.tokenizer, generator.hf_model_type, options, generator.processor)

    @cached_property
    def _tool_parser(self) -> ToolParser:
        return ToolParser.get_tool_parser(self._settings.format, self._generator.tokenizer)

    def _agent_name(self, prompt: dict[str, Any]) -> str:
        """Returns the name of the agent loop that runs this row."""
        return prompt.get("agent_name") or self._generator.rollout_config.agent.default_agent_loop

    def tool_schemas(self, prompt: dict[str, Any]) -> dict[str, Any]:
        """Returns the schemas of the row's tools by name. Only `tool_agent` and its subclasses are known to run any."""
        tools = {tool.name: tool.tool_schema for tool in self._generator.tools or ()}
        loop = loop_target(self._agent_name(prompt)) if tools else None
        loop = get_object(loop) if isinstance(loop, str) else loop
        if not (isinstance(loop, type) and issubclass(loop, ToolAgentLoop)):
            return {}
        selection = (prompt.get("extra_info") or {}).get("tool_selection")
        if selection is None or not len(selection):
            return tools
        return {name: tools[name] for name in selection if name in tools}

    async def replay(self, prompt: dict[str, Any], prompt_ids: list[int], trace: Turns) -> Replay | Fault:
        """Tokenises a trace with tool calls turn by turn as the agent loop would, or returns why it could not."""
        if not (schemas := self.tool_schemas(prompt)):
            return Fault("no_tools", f"a row that gets no tools from {self._agent_name(prompt)}")
        described = [schema.model_dump(exclude_unset=True, exclude_none=True) for schema in schemas.values()]
        replay = Replay(self._encoder, self._prompt_builder, prompt["raw_prompt"], prompt_ids, described)
        for turns_done, step in enumerate(trace.steps):
            if limit := self._turn_limit_reached(turns_done):
                return Fault("tool_limits", f"{len(trace.steps)} turns with calls, and {limit}")
            if fault := await self._replay_tool_turn(replay, step, schemas):
                return fault
        ids = replay.answer(trace.answer)
        if not self._turn_limit_reached(len(trace.steps)) and (await self._parse_tool_calls(ids, schemas))[1]:
            return Fault("bad_turns", "a tool call has no output")
        return replay

    def _turn_limit_reached(self, turns_done: int) -> str | None:
        """Returns the setting, with its value, that makes the next turn a rollout's last, or None if none does."""
        for name, count in ("max_assistant_turns", turns_done + 1), ("max_user_turns", turns_done):
            if (limit := getattr(self._settings, name)) and count >= limit:
                return f"{name}={limit}"
        return None

    async def _parse_tool_calls(self, ids: list[int], schemas: dict[str, Any]) -> tuple[str, list[Any]]:
        """Returns the text and the tool calls that the agent's parser reads in these tokens."""
        return await self._tool_parser.extract_tool_calls(ids, list(schemas.values()))

    async def _replay_tool_turn(self, replay: Replay, step: Step, schemas: dict[str, Any]) -> Fault | None:
        """Adds one turn's tool calls and their outputs to `replay`, or returns why no rollout could make them."""
        settings, count = self._settings, len(step.outputs)
        ids = replay.call(step, self._tool_parser.stop_token_ids)
        if is_still_thinking(self._generator.tokenizer, *replay.turns[-1]):
            return Fault("unfinished", "a tool call with no thinking before it")
        if count > settings.max_parallel_calls:
            return Fault("tool_limits", f"{count} calls at once, and max_parallel_calls={settings.max_parallel_calls}")
        text, calls = await self._parse_tool_calls(ids, schemas)
        calls = calls[: settings.max_parallel_calls]
        if len(calls) != count:
            return Fault("bad_turns", f"{count} outputs for the {len(calls)} calls that format={settings.format} reads")
        if unknown := [call.name for call in calls if call.name not in schemas]:
            return Fault("no_tools", f"a call of {unknown[0]}, where the row has {', '.join(schemas)}")
        limit, side = settings.max_tool_response_length, settings.tool_response_truncate_side
        try:
            replay.add_outputs(
                text or "",
                [Call(call.name, call.arguments) for call in calls],
                [shortened(output, limit, side) for output in step.outputs],
                [call.tool_call_id for call in calls],
            )
        except Unreplayable as error:
            return Fault("bad_turns", str(error))
        return None


@dataclass
class Candidate:
    """A tokenised trace that may become an expert row."""

    token_ids: list[int]
    mask: list[int]  # 0 on a tool's output
    num_turns: int = 2  # as verl counts them, the prompt included
    teacher_log_probs: list[float] | None = None
    is_own: bool = False


def check_fit(candidate: Candidate, teacher: Any, prompt_len: int, limit: int, context: Context) -> Candidate | Fault:
    """Returns the candidate with its teacher's log-probabilities, or a fault if it is too long or those do not fit.

    A trace is never cut: it would lose its answer.
    """
    length = len(candidate.token_ids)
    if length > context.room(prompt_len):
        return Fault("beyond_context", f"{prompt_len + length} tokens with the prompt, and {context.setting}")
    if length > limit:
        return Fault("too_long", f"{length} tokens against a limit of {limit}")
    if teacher is None:
        return candidate
    if (log_probs := align_log_probs(teacher, candidate.mask)) is None:
        return Fault("bad_log_probs", f"{len(teacher)} values for {sum(candidate.mask)} tokens")
    if not are_log_probs(log_probs):
        return Fault("bad_log_probs", "a value above 0, or not a number")
    return replace(candidate, teacher_log_probs=log_probs)


def _candidate_from_success(success: Success) -> Candidate:
    """Returns one of the policy's own kept successes, in its original tokens, as a candidate expert."""
    assert success.token_ids is not None
    mask = [1] * len(success.token_ids) if success.mask is None else success.mask.astype(int).tolist()
    return Candidate(success.token_ids.tolist(), mask, success.num_turns)


def _rejection_reason(expert: Trajectory) -> Fault | None:
    """Returns why a scored trace may not be used as an expert, or None if it may."""
    if expert.is_unfinished:
        return Fault("unfinished", "a solution with no thinking")
    if not isinstance(reward := expert.reward, Reward):
        return Fault("unscored", reward.cause if reward else "")
    return None if reward.is_right else Fault("unrewarded", f"a score of {reward.score:g}")


class ExpertRows:
    """Turns a prompt's traces into scored expert rows."""

    def __init__(self, generator: Generator, rewards: RewardPool) -> None:
        self._generator, self._rewards, self._config = generator, rewards, generator.rollout_config
        self._encoder = TraceEncoder(generator.tokenizer, generator.model_config.generation_config)
        self._tools = ToolExperts(generator, self._encoder)

    async def build_experts(self, job: Job, prompt_only_output: AgentLoopOutput, outcome: Outcome) -> list[Trajectory]:
        """Returns the first traces that fit and are scored right, up to the job's number of slots for experts.

        It counts in `outcome` why any slot stayed empty.
        """
        experts: list[Trajectory] = []
        refused: list[Fault] = []
        async for candidate in self._candidates(job, prompt_only_output.prompt_ids, experts):
            if isinstance(candidate, Fault):
                refused.append(candidate)
                continue
            expert = self._build_trajectory(job, job.rollouts[len(experts)], prompt_only_output, candidate)
            await self._rewards.score(job, [expert])
            if fault := _rejection_reason(expert):
                refused.append(fault)
                continue
            experts.append(self._trajectory_to_train_on(job, prompt_only_output, candidate, expert))
            if candidate.is_own:
                outcome.own_traces += 1
            if len(experts) == job.expert_places:
                break
        unfilled = job.expert_places - len(experts)
        reasons = [fault.kind for fault in refused] + ["missing"] * unfilled
        outcome.experts.update(["used"] * len(experts) + reasons[:unfilled])
        outcome.expert_notes = {fault.kind: fault.cause for fault in refused}
        return experts

    async def _candidates(self, job: Job, prompt_ids: list[int], used: Sized) -> AsyncIterator[Candidate | Fault]:
        """Yields a candidate or a fault for each trace, then for the policy's own success if none is `used`."""
        limits = len(prompt_ids), self._config.response_length, self._generator.context
        traces = read_traces(job.expert_cell, job.prompt.get("raw_prompt"))
        for trace, teacher in zip_longest(traces, read_log_probs(job.teacher_cell)):
            if trace:
                candidate = await self._encode_trace(job, prompt_ids, trace)
                yield candidate if isinstance(candidate, Fault) else check_fit(candidate, teacher, *limits)
        if (own := job.own_success) and job.is_later and not len(used):
            if own.token_ids is None:
                candidate = await self._encode_trace(job, prompt_ids, str(own.text))
            else:
                candidate = _candidate_from_success(own)
            sampled = own.log_probs.tolist() if own.log_probs is not None and self._config.calculate_log_probs else None
            if isinstance(candidate, Fault):
                yield candidate
            else:
                yield check_fit(replace(candidate, is_own=True), sampled, *limits)

    async def _encode_trace(self, job: Job, prompt_ids: list[int], trace: Trace) -> Candidate | Fault:
        """Tokenises a trace as a response to the prompt, or returns why no rollout could have written it."""
        if isinstance(trace, str):
            if not self._tools.tool_schemas(job.prompt):
                ids = self._encoder.encode(prompt_ids, trace)
                return Candidate(ids, [1] * len(ids))
            trace = Turns((), trace)  # the agent would run any call in it
        if trace.flaw:
            return Fault("bad_turns", trace.flaw)
        replay = await self._tools.replay(job.prompt, prompt_ids, trace)
        if isinstance(replay, Fault):
            return replay
        return Candidate(replay.response_ids, replay.mask, 2 * len(trace.steps) + 2)

    def _trajectory_to_train_on(
        self, job: Job, prompt_only_output: AgentLoopOutput, candidate: Candidate, scored: Trajectory
    ) -> Trajectory:
        """Returns the trajectory to train on, which is the scored one. The rehearsal overrides this to shorten it."""
        return scored

    def _build_trajectory(
        self, job: Job, number: int, prompt_only_output: AgentLoopOutput, candidate: Candidate
    ) -> Trajectory:
        """Builds an unscored trajectory from the prompt and the candidate's tokens, and marks its row as an expert."""
        length = len(candidate.token_ids)
        log_probs = candidate.teacher_log_probs or [0.0] * length
        answer: dict[str, Any] = {
            "response_ids": candidate.token_ids,
            "response_mask": candidate.mask,
            "num_turns": candidate.num_turns,
            "response_logprobs": log_probs if self._config.calculate_log_probs else None,
            "reward_score": None,
            "extra_fields": {"turn_scores": [], "tool_rewards": []},
        }
        expert = self._generator.trajectory(job, number, [prompt_only_output.model_copy(update=answer)])
        expert.rows[0].is_expert, expert.rows[0].has_teacher = True, candidate.teacher_log_probs is not None
        return expert
