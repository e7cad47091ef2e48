"""Holds a trace to what the row's agent loop allows: its tools, its parser of calls and its limits."""

from functools import cached_property
from typing import Any

from hydra.utils import get_object
from verl.experimental.agent_loop.agent_loop import _agent_loop_registry
from verl.experimental.agent_loop.tool_agent_loop import ToolAgentLoop
from verl.experimental.agent_loop.tool_parser import ToolParser

from verl_brorl.rewards.thinking import is_still_thinking
from verl_brorl.rollout.generation import Generator
from verl_brorl.rollout.prompt_builder import prompt_builder
from verl_brorl.rollout.replay import Replay, Unreplayable, shortened
from verl_brorl.rollout.results import Fault
from verl_brorl.rollout.traces import TraceEncoder
from verl_brorl.rollout.turns import Call, Step, Turns


class ToolExperts:
    """No tool is run: the trace says what each returned."""

    def __init__(self, generator: Generator, encoder: TraceEncoder) -> None:
        self._generator, self._encoder, self._settings = generator, encoder, generator.rollout_config.multi_turn

    @cached_property
    def _builder(self) -> Any:
        generator = self._generator
        options = generator.config.data.get("apply_chat_template_kwargs") or {}
        return prompt_builder(generator.tokenizer, generator.hf_model_type, options, generator.processor)

    @cached_property
    def _parser(self) -> ToolParser:
        return ToolParser.get_tool_parser(self._settings.format, self._generator.tokenizer)

    def _agent(self, prompt: dict[str, Any]) -> str:
        return prompt.get("agent_name") or self._generator.rollout_config.agent.default_agent_loop

    def schemas(self, prompt: dict[str, Any]) -> dict[str, Any]:
        """The row's tools by name. Only `tool_agent` and its subclasses are known to run any."""
        tools = {tool.name: tool.tool_schema for tool in self._generator.tools or ()}
        loop = _agent_loop_registry.get(self._agent(prompt), {}).get("_target_") if tools else None
        loop = get_object(loop) if isinstance(loop, str) else loop
        if not (isinstance(loop, type) and issubclass(loop, ToolAgentLoop)):
            return {}
        selection = (prompt.get("extra_info") or {}).get("tool_selection")
        if selection is None or not len(selection):
            return tools
        return {name: tools[name] for name in selection if name in tools}

    async def replay(self, prompt: dict[str, Any], prompt_ids: list[int], trace: Turns) -> Replay | Fault:
        if not (schemas := self.schemas(prompt)):
            return Fault("no_tools", f"a row that gets no tools from {self._agent(prompt)}")
        described = [schema.model_dump(exclude_unset=True, exclude_none=True) for schema in schemas.values()]
        replay = Replay(self._encoder, self._builder, prompt["raw_prompt"], prompt_ids, described)
        for done, step in enumerate(trace.steps):
            if limit := self._last_turn(done):
                return Fault("tool_limits", f"{len(trace.steps)} turns with calls, and {limit}")
            if fault := await self._step(replay, step, schemas):
                return fault
        ids = replay.answer(trace.answer)
        if not self._last_turn(len(trace.steps)) and (await self._parse(ids, schemas))[1]:
            return Fault("bad_turns", "a tool call has no output")
        return replay

    def _last_turn(self, done: int) -> str | None:
        """The setting that ends a rollout with its next turn, after `done` turns with calls."""
        for name, count in ("max_assistant_turns", done + 1), ("max_user_turns", done):
            if (limit := getattr(self._settings, name)) and count >= limit:
                return f"{name}={limit}"
        return None

    async def _parse(self, ids: list[int], schemas: dict[str, Any]) -> tuple[str, list[Any]]:
        return await self._parser.extract_tool_calls(ids, list(schemas.values()))

    async def _step(self, replay: Replay, step: Step, schemas: dict[str, Any]) -> Fault | None:
        settings, count = self._settings, len(step.outputs)
        ids = replay.call(step, self._parser.stop_token_ids)
        if is_still_thinking(self._generator.tokenizer, *replay.turns[-1]):
            return Fault("unfinished", "a tool call with no thinking before it")
        if count > settings.max_parallel_calls:
            return Fault("tool_limits", f"{count} calls at once, and max_parallel_calls={settings.max_parallel_calls}")
        text, calls = await self._parse(ids, schemas)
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
