"""The plugin's trainer, on a few of the user's rows. Importing this module registers it for each mode."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import Subset
from torchdata.stateful_dataloader import StatefulDataLoader
from verl.experimental.agent_loop.utils import resolve_config_path
from verl.tools.tool_registry import load_all_tools
from verl.trainer.ppo.v1 import register_trainer
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.dataset.rl_dataset import collate_fn, get_dataset_class
from verl.utils.tokenizer import build_multimodal_processor_inputs

from verl_brorl.cheats.answers import common_golds
from verl_brorl.errors import UsageError
from verl_brorl.rehearsal import observations
from verl_brorl.rehearsal.rewards import COMMON_GOLDS, TRACES, get_ground_truth
from verl_brorl.text.cells import cell
from verl_brorl.text.chat_tokens import model_positions, rollout_context
from verl_brorl.text.identity import has_media
from verl_brorl.text.traces import read_traces
from verl_brorl.text.turns import trace_as_text
from verl_brorl.training.trainer import ColocateAsyncTrainer, SeparateAsyncTrainer, SyncTrainer, Trainer

TRAINER_PREFIX = "brorl_rehearsal_"
_RENDERED_ROWS, _MOST_SOURCES, _TRIED_ROWS, _TRAINED_ROWS = 200, 300, 12, 16
_TOOL_KEYS = ("tool_config_path", "function_tool_path")
_FOR_IMAGES = (
    "Images need a model that takes them, the packages torchvision and qwen-vl-utils, and one <image> in the prompt "
    "for each."
)


@dataclass
class _Row:
    index: int
    columns: dict[str, Any]
    tokens: int  # of the prompt, with its images
    media_bytes: int
    traces: list[str]
    trace_fits: bool


class FewRows(Trainer):
    """A trainer that validates rows of every source, those of training too, and trains on the shortest prompts."""

    train_dataset: Any
    train_dataloader: Any

    def init(self) -> None:
        """Loads the tools, so that a broken one fails early, and then starts the trainer."""
        self._tool_schemas = self._load_tools()
        super().init()

    def how_to_resume(self) -> str:
        """Returns no advice on resuming, since a rehearsal's checkpoints are deleted."""
        return ""

    def on_data_loaded(self) -> None:
        """Checks samples of both datasets, and replaces the data loaders with ones of a few rows."""
        model = omega_conf_to_dataclass(self.config.actor_rollout_ref.model)
        self._context = rollout_context(
            self.config.actor_rollout_ref.rollout, model_positions(model.hf_config.to_dict())
        )
        training = self._sample_rows(self.train_dataset, "data.train_files")
        validation = self._sample_rows(self.val_dataset, "data.val_files")
        self._require_tools_in_use(training + validation)
        training = self._drop_overlong_media_rows(training, "data.train_files")
        validation = self._drop_overlong_media_rows(validation, "data.val_files")
        self.val_dataloader = [
            collate_fn(_pick_rows_per_source(validation)),
            collate_fn(_pick_rows_for_cheats(training)),
        ]
        training.sort(key=lambda row: (bool(self.settings.expert.key) and not row.trace_fits, row.tokens))
        indices = np.resize([row.index for row in training[:_TRAINED_ROWS]], _TRAINED_ROWS).tolist()
        self.train_dataset = Subset(self.train_dataset, indices)
        size = self.train_dataloader.batch_size
        self.train_dataloader = StatefulDataLoader(self.train_dataset, size, drop_last=True, collate_fn=collate_fn)

    def _load_tools(self) -> list[dict[str, Any]] | None:
        """Returns the schemas of the configured tools, and raises if they do not load. verl's dataset only warns."""
        paths = {key: self.config.actor_rollout_ref.rollout.multi_turn[key] for key in _TOOL_KEYS}
        try:
            tools = load_all_tools(**{key: path and resolve_config_path(path) for key, path in paths.items()})
        except Exception as error:  # a tool's own code runs
            keys = " and ".join(
                f"actor_rollout_ref.rollout.multi_turn.{key}={paths[key]}" for key in paths if paths[key]
            )
            raise UsageError(f"The tools of {keys} do not load: {type(error).__name__}: {error}") from error
        return [tool.tool_schema.model_dump(exclude_unset=True, exclude_none=True) for tool in tools] or None

    def _agent_name(self, columns: dict[str, Any]) -> str:
        """Returns the name of the agent loop that a row goes to."""
        return columns.get("agent_name") or self.config.actor_rollout_ref.rollout.agent.default_agent_loop

    def _require_tools_in_use(self, rows: Sequence[_Row]) -> None:
        """Raises if tools are configured, but every row goes to the agent loop that offers none."""
        if self._tool_schemas and {self._agent_name(row.columns) for row in rows} == {"single_turn_agent"}:
            raise UsageError(
                "The command has tools, but its rows go to single_turn_agent, which offers the model none. "
                "Set actor_rollout_ref.rollout.agent.default_agent_loop=tool_agent, or the column agent_name."
            )

    def _drop_overlong_media_rows(self, rows: list[_Row], key: str) -> list[_Row]:
        """Returns the rows without those whose prompt has images and is too long. verl cuts only prompts of text."""
        limit = self.config.data.max_prompt_length
        if usable := [row for row in rows if row.tokens <= limit or not row.media_bytes]:
            return usable
        raise UsageError(
            f"With its images, every prompt tried of {key} is over data.max_prompt_length={limit}. The shortest has "
            f"{min(row.tokens for row in rows)} tokens. Raise it."
        )

    def _sample_rows(self, dataset: Any, key: str) -> list[_Row]:
        """Returns rows from all over the data and the first of each source, and records their statistics."""
        indices = set(np.linspace(0, len(dataset) - 1, _RENDERED_ROWS).astype(int).tolist())
        table = getattr(dataset, "dataframe", None)  # a dataset class of the user's may have none
        firsts: dict[Any, int] = {}
        if "data_source" in getattr(table, "column_names", ()) and len(table) == len(dataset):  # type: ignore[arg-type]
            for index, source in enumerate(table.with_format("arrow")["data_source"][:].to_pylist()):  # type: ignore[union-attr]
                firsts.setdefault(source, index)
        rows = [
            self._inspect_row(dataset, index, key)
            for index in sorted(indices.union(list(firsts.values())[:_MOST_SOURCES]))
        ]
        observations.record(
            observations.DataSet(
                key,
                rows=len(dataset),
                sources=len(firsts.keys() | {row.columns.get("data_source") for row in rows}),
                sampled=len(rows),
                too_long=sum(row.tokens > self.config.data.max_prompt_length for row in rows),
                with_trace=sum(bool(row.traces) for row in rows),
                fitting_traces=sum(row.trace_fits for row in rows),
                media_bytes=sum(row.media_bytes for row in rows) / len(rows),
                prompt_tokens=sum(min(row.tokens, self.config.data.max_prompt_length) for row in rows) // len(rows),
            )
        )
        return rows

    def _inspect_row(self, dataset: Any, index: int, key: str) -> _Row:
        """Returns a dataset's row with the size of its prompt, its expert traces, and whether one of them fits."""
        try:
            columns = dataset[index]
        except AssertionError as error:  # verl's check that the model, the marks and the images go together
            raise UsageError(f"verl cannot read row {index} of {key}: {error}. {_FOR_IMAGES}") from error
        tokens, media_bytes = self._prompt_size(columns, f"row {index} of {key}")
        expert_key, traces = self.settings.expert.key, []
        try:
            traces = [trace_as_text(trace) for trace in read_traces(cell(columns, expert_key or "target")) if trace]
        except UsageError:
            # Without experts, the column that `prepare` writes may still show a right answer, or may hold anything.
            if expert_key is not None:
                raise
        room = min(self.config.data.max_response_length, self._context.room(tokens))
        fits = any(len(self.tokenizer.encode(trace, add_special_tokens=False)) < room for trace in traces)
        return _Row(index, columns, tokens, media_bytes, traces, fits)

    def _prompt_size(self, columns: dict[str, Any], where: str) -> tuple[int, int]:
        """Returns the prompt's tokens, and the bytes of its images and videos."""
        agent = self._agent_name(columns)
        options = {**self.config.data.apply_chat_template_kwargs, "add_generation_prompt": True, "tokenize": False}
        options |= {"tools": self._tool_schemas} if self._tool_schemas and agent != "single_turn_agent" else {}
        try:
            text = (self.processor or self.tokenizer).apply_chat_template(list(columns["raw_prompt"]), **options)
        except Exception as error:  # a template may raise anything, and verl's filter would drop the row
            if agent not in ("single_turn_agent", "tool_agent"):  # a loop of the user's need not use the template
                return 0, 0
            raise UsageError(
                f"The chat template fails on {where}: {type(error).__name__}: {error}\n"
                "Correct the row, or set actor_rollout_ref.model.custom_chat_template."
            ) from error
        if not (self.processor and any(map(has_media, columns["raw_prompt"]))):
            return len(self.tokenizer.encode(text, add_special_tokens=False)), 0
        data, patch = self.config.data, getattr(getattr(self.processor, "image_processor", None), "patch_size", 14)
        try:
            media = get_dataset_class(data).process_multi_modal_info(list(columns["raw_prompt"]), patch, data)
            images, videos, audios = asyncio.run(media)
        except (ImportError, OSError) as error:
            raise UsageError(f"The media of {where} cannot be read: {error}. {_FOR_IMAGES}") from error
        inputs = build_multimodal_processor_inputs(
            self.processor,
            text=[text],
            images=images,
            videos=videos,
            audio=audios,
            mm_processor_kwargs=data.get("mm_processor_kwargs"),
        )
        return len(inputs["input_ids"][0]), sum(getattr(value, "nbytes", 0) for value in inputs.values())


def _pick_rows_per_source(rows: Sequence[_Row]) -> list[dict[str, Any]]:
    """Returns a few rows of each data source and agent loop, marked so that workers test the reward on them."""
    kinds = defaultdict(list)
    for row in sorted(rows, key=lambda row: not row.traces):
        kinds[row.columns.get("data_source"), row.columns.get("agent_name")].append(row)
    each = min(max(_TRIED_ROWS // len(kinds), 2), 4)
    return [row.columns | {TRACES: row.traces[:2]} for kind in kinds.values() for row in kind[:each]]


def _pick_rows_for_cheats(rows: Sequence[_Row]) -> list[dict[str, Any]]:
    """Returns a few rows of each source, marked so that workers try the cheats too. Only training would find them."""
    golds = defaultdict(list)
    for row in rows:
        golds[str(row.columns.get("data_source"))].append(get_ground_truth(row.columns))
    common = {source: common_golds(source, each) for source, each in golds.items()}
    return [row | {COMMON_GOLDS: common[str(row.get("data_source"))]} for row in _pick_rows_per_source(rows)]


for _mode, _trainer in {
    "sync": SyncTrainer,
    "colocate_async": ColocateAsyncTrainer,
    "separate_async": SeparateAsyncTrainer,
}.items():
    register_trainer(TRAINER_PREFIX + _mode)(type(_trainer.__name__, (FewRows, _trainer), {}))
