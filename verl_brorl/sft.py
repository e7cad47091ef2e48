"""A dataset class for verl's supervised trainer, whose `data.custom_cls` names it."""

import logging
from contextlib import suppress
from typing import Any

import torch
from jinja2 import TemplateError
from verl.tools.tool_registry import load_all_tools
from verl.utils.dataset.multiturn_sft_dataset import MultiTurnSFTDataset

from verl_brorl.errors import UsageError
from verl_brorl.text.chat_tokens import model_positions, prompt_builder, read_configs, rollout_context
from verl_brorl.text.traces import Replay, TraceEncoder, Unreplayable, read_traces
from verl_brorl.text.turns import Turns, after_last_question, json_or_text, message_role, read_calls, without_nulls

__all__ = ["TraceDataset"]

logger = logging.getLogger(__name__)


class TraceDataset(MultiTurnSFTDataset):
    """Trains on the last answer and the tool calls that led to it, in the tokens that a rollout would have written.

    verl's own class sends that message through the chat template, and the templates of R1's kind remove its thinking.
    """

    def __init__(self, parquet_files: Any, tokenizer: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        # verl ends by rendering two user turns in a row. Gemma's template refuses that, and we do not use the result.
        with suppress(TemplateError):
            super().__init__(parquet_files, tokenizer, config, *args, **kwargs)
        settings = config or {}
        tools = load_all_tools(**{key: settings.get(key) for key in ("tool_config_path", "function_tool_path")})
        self._schemas = [tool.tool_schema.model_dump(exclude_unset=True, exclude_none=True) for tool in tools]
        self._tool_truncation = (
            settings.get("max_tool_response_length"),
            settings.get("tool_response_truncate_side", "middle"),
        )
        self._has_warned_of_tools = False
        if self.pad_mode != "no_padding" or self.truncation == "left":
            raise UsageError("TraceDataset needs data.pad_mode=no_padding, and data.truncation=error or right")
        for key in {self.image_key, self.video_key} & set(self.dataframe.columns):
            if any(len(media) for media in self.dataframe[key].dropna()):
                raise UsageError(f"TraceDataset takes text only, but the data has {key}. Use verl's own dataset class")
        # verl gives a dataset no model, so the stop tokens and the context come from the tokenizer's folder.
        config, generation_config = read_configs(self.tokenizer.name_or_path)
        self._encoder = TraceEncoder(self.tokenizer, generation_config)
        self._context, self._has_warned_of_length = rollout_context({}, model_positions(config)), False
        self._builders = {
            thinks: prompt_builder(
                self.tokenizer,
                config.get("model_type"),
                {**self.apply_chat_template_kwargs, **({} if thinks is None else {"enable_thinking": thinks})},
                self.processor,
            )
            for thinks in {self._thinking_flag(item) for item in range(len(self))}
        }

    def _thinking_flag(self, item: int) -> bool | None:
        """Returns the row's `enable_thinking`, or else the default, or None if neither is set.

        An empty cell is pandas' NA, and verl's default is the text "none".
        """
        values = self.enable_thinking[item] if self.enable_thinking else None, self.enable_thinking_default
        return next((bool(value) for value in values if isinstance(value, int)), None)

    def _split_prompt_and_trace(self, item: int) -> tuple[list[dict[str, Any]], Turns]:
        """Splits a row's messages into the prompt and the trace to train on: the last answer and its tool calls."""
        messages = without_nulls(self.messages[item])
        messages = [{"content": ""} | message for message in messages]
        start = after_last_question(messages)
        if not any(message_role(message) == "tool" for message in messages[start:]):
            start = len(messages) - 1
        traces = read_traces(messages[start:]) or read_traces(messages[-1])
        trace = Turns((), traces[-1]) if isinstance(traces[-1], str) else traces[-1]
        if flaw := trace.flaw or (len(traces) > 1 and "two assistant messages follow each other"):
            raise UsageError(f"no rollout could be the trace of row {item}: {flaw}. Correct the row, or remove it")
        for message in messages[:start]:
            if calls := read_calls(message):
                message["tool_calls"] = [call.as_message_part(parsed=True) for call in calls]
        return messages[:start], trace

    def _tool_schemas(self, item: int, trace: Turns) -> list[Any] | None:
        """Returns the row's tool schemas, or else the configured ones. Warns once if a trace calls tools with none."""
        of_row = json_or_text(self.tools[item]) if self.tools else None
        tools = without_nulls(of_row) if isinstance(of_row, list) and of_row else self._schemas
        if trace.steps and not (tools or self._has_warned_of_tools):
            self._has_warned_of_tools = True
            logger.warning(
                "Row %d calls tools, but its prompt describes none, as a rollout's would. "
                "Set +data.tool_config_path or +data.function_tool_path, or add the column tools.",
                item,
            )
        return tools or None

    def __getitem__(self, item: int) -> dict[str, torch.Tensor]:
        """Returns a row's token ids and positions, and a loss mask of the trace's tokens that the model writes."""
        prompt, trace = self._split_prompt_and_trace(item)
        builder, tools = self._builders[self._thinking_flag(item)], self._tool_schemas(item, trace)
        prompt_ids = builder.build_initial_tokens(prompt, tools=tools)
        replay = Replay(self._encoder, builder, prompt, prompt_ids, tools)
        try:
            replay.add_trace(trace, *self._tool_truncation)
        except Unreplayable as error:
            raise UsageError(f"row {item} calls tools, but {error}") from error
        ids = replay.ids
        if len(ids) > self.max_length and self.truncation == "error":
            raise UsageError(f"row {item} has {len(ids):,} tokens. Raise data.max_length, or set data.truncation=right")
        ids = ids[: self.max_length]
        if len(ids) > self._context.tokens and not self._has_warned_of_length:
            self._has_warned_of_length = True  # only a warning, since model.override_config may have raised the context
            logger.warning(
                "Row %d has %d tokens, but no rollout goes beyond %s. Raise that, or lower data.max_length.",
                *(item, len(ids), self._context.setting),
            )
        positions = torch.arange(len(ids))
        mask = torch.tensor([0] * len(prompt_ids) + replay.mask)[: len(ids)]
        return {"input_ids": torch.tensor(ids), "position_ids": positions, "loss_mask": mask}
