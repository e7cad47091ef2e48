"""A dataset class for verl's supervised trainer, whose `data.custom_cls` names it."""

import logging
from contextlib import suppress
from typing import Any

import torch
from jinja2 import TemplateError
from verl.utils.dataset.multiturn_sft_dataset import MultiTurnSFTDataset

from verl_brorl.data.chat_tokens import read_configs
from verl_brorl.errors import UsageError
from verl_brorl.rollout.context import context_of, model_positions
from verl_brorl.rollout.prompt_builder import prompt_builder
from verl_brorl.rollout.traces import TraceEncoder, read_traces

__all__ = ["TraceDataset"]

logger = logging.getLogger(__name__)


class TraceDataset(MultiTurnSFTDataset):
    """Trains on the last message, in the tokens that a rollout would have written.

    verl's own class sends that message through the chat template, and the templates of R1's kind remove its thinking.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.pad_mode != "no_padding" or self.truncation == "left":
            raise UsageError("TraceDataset needs data.pad_mode=no_padding, and data.truncation=error or right")
        for key in {self.image_key, self.video_key} & set(self.dataframe.columns):
            if any(len(media) for media in self.dataframe[key].dropna()):
                raise UsageError(f"TraceDataset takes text only, but the data has {key}. Use verl's own dataset class")
        # verl gives a dataset no model, so the stop tokens and the context come from the tokenizer's folder.
        config, generation_config = read_configs(self.tokenizer.name_or_path)
        self._encoder = TraceEncoder(self.tokenizer, generation_config)
        self._context, self._has_warned = context_of({}, model_positions(config)), False
        self._builders = {
            thinks: prompt_builder(
                self.tokenizer,
                config.get("model_type"),
                {**self.apply_chat_template_kwargs, **({} if thinks is None else {"enable_thinking": thinks})},
                self.processor,
            )
            for thinks in {self._thinks(item) for item in range(len(self))}
        }

    def _read_files_and_process(self) -> None:
        # verl ends by rendering two user turns in a row. Gemma's template refuses that, and we do not use the result.
        with suppress(TemplateError):
            super()._read_files_and_process()

    def _thinks(self, item: int) -> bool | None:
        """None if it is not set: an empty cell is pandas' NA, and verl's default is the text "none"."""
        values = self.enable_thinking[item] if self.enable_thinking else None, self.enable_thinking_default
        return next((bool(value) for value in values if isinstance(value, int)), None)

    def __getitem__(self, item: int) -> dict[str, torch.Tensor]:
        *prompt, last = self.messages[item]
        tools = self.tools[item] if self.tools and isinstance(self.tools[item], list) else None
        prompt_ids = self._builders[self._thinks(item)].build_initial_tokens(prompt, tools=tools or None)
        ids = [*prompt_ids, *self._encoder.encode(prompt_ids, read_traces(last)[0])]
        if len(ids) > self.max_length and self.truncation == "error":
            raise UsageError(f"row {item} has {len(ids):,} tokens. Raise data.max_length, or set data.truncation=right")
        ids = ids[: self.max_length]
        if len(ids) > self._context.tokens and not self._has_warned:
            self._has_warned = True  # only a warning, since model.override_config may have raised the context
            logger.warning(
                "Row %d has %d tokens, but no rollout goes beyond %s. Raise that, or lower data.max_length.",
                *(item, len(ids), self._context.setting),
            )
        positions = torch.arange(len(ids))
        mask = (positions >= len(prompt_ids)).long()
        return {"input_ids": torch.tensor(ids), "position_ids": positions, "loss_mask": mask}
