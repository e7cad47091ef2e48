"""verl's FSDP and Megatron engines, with our packing in place of verl's search for dynamic micro-batches.

An engine makes its micro-batches itself. So it gets an outline that has one row for each of ours, and takes those one
by one. Each is exchanged for the real micro-batch just before the model runs.
"""

import logging
import math
import os
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from tensordict import TensorDict
from verl.utils import tensordict_utils as tu
from verl.utils.device import get_device_name
from verl.utils.seqlen_balancing import restore_dynamic_batch
from verl.workers.engine import EngineRegistry
from verl.workers.engine_workers import TrainingWorker

from verl_brorl.training.ranks.packing import Packer, Parts
from verl_brorl.training.ranks.shared_prompts import PromptSharing, get_shared_prompts
from verl_brorl.training.ranks.slicing import Slicer, batch_options
from verl_brorl.training.store import unpack

logger = logging.getLogger(__name__)

LOSS_IS_ROW_ADDITIVE = "brorl_loss_is_row_additive"  # an option of a batch; without it, training keeps verl's packing
_INDEX = "brorl_index"


class _Packing:
    """A mixin for one of verl's engines, which replaces its dynamic batching."""

    _model_type: str
    _packed: tuple[Slicer, Parts] | None = None

    def __init__(self, *, model_config: Any, **configs: Any) -> None:
        model_config.model_type = self._model_type  # verl has put there the name under which this class is registered
        super().__init__(model_config=model_config, **configs)  # type: ignore[call-arg]

    def _packing_constraints(self, forward_only: bool) -> tuple[int, int] | None:
        """Returns how many ranks share a row, and the number that must divide the count of micro-batches.

        None leaves the packing to verl.
        """
        raise NotImplementedError

    def forward_backward_batch(self, data: TensorDict, loss_function: Any, forward_only: bool = False) -> Any:
        """Runs verl's method on our packed micro-batches, and returns its outputs in the batch's row order."""
        run = super().forward_backward_batch  # type: ignore[misc]
        if not (parts := self._pack(data, forward_only)):
            return run(data, loss_function, forward_only)
        self._packed = Slicer(data), parts
        try:
            output = run(_build_outline(data, parts), loss_function, forward_only)
        finally:
            self._packed = None
        for name, column in output.get("model_output", {}).items():
            output["model_output"][name] = restore_dynamic_batch(column, parts)
        return output

    def _pack(self, data: TensorDict, forward_only: bool) -> Parts | None:
        """Returns each micro-batch's row indices, as many micro-batches on all ranks, or None to leave it to verl."""
        may_pack = tu.get(data, "use_dynamic_bsz") and (forward_only or tu.get(data, LOSS_IS_ROW_ADDITIVE))
        if not (may_pack and (constraints := self._packing_constraints(forward_only))):
            return None
        ranks_per_row, multiple = constraints
        lengths, limit = data["input_ids"].offsets().diff().tolist(), data["max_token_len_per_gpu"] * ranks_per_row
        packer = Packer(lengths, limit, get_shared_prompts(data)) if max(lengths) <= limit else None
        # A count above the rows cannot be met. All ranks then go on to verl's search, which says why.
        needed = torch.tensor(packer.min_count if packer else len(lengths) + 1, device=get_device_name())
        dist.all_reduce(needed, dist.ReduceOp.MAX, self.get_data_parallel_group())  # type: ignore[attr-defined]
        count = math.ceil(int(needed) / multiple) * multiple
        return packer.pack(count) if packer and count <= len(lengths) else None

    def _real_micro_batch(self, micro_batch: TensorDict) -> TensorDict:
        """Returns the packed micro-batch for which this placeholder row stands, or its argument if verl packed it."""
        if self._packed is None:
            return micro_batch
        rows, parts = self._packed
        return rows.take(parts[int(micro_batch[_INDEX])], batch_options(micro_batch))


def _build_outline(data: TensorDict, parts: Parts) -> TensorDict:
    """Builds a placeholder batch with one row for each micro-batch, which holds its index and its token counts.

    The engines read no more of a batch than the sums of these two masks, for the loss's denominators.
    """
    row_sums = {
        "loss_mask": torch.stack([mask.sum() for mask in unpack(data["loss_mask"])]),
        "attention_mask": data["input_ids"].offsets().diff(),
    }
    columns = {name: torch.stack([sums[part].sum() for part in parts]) for name, sums in row_sums.items()}
    options = batch_options(data) | {"use_dynamic_bsz": False, "micro_batch_size_per_gpu": 1}
    return tu.get_tensordict(columns | {_INDEX: torch.arange(len(parts))}, options)


class FsdpPacking(_Packing):
    ulysses_sequence_parallel_size: int

    def _packing_constraints(self, forward_only: bool) -> tuple[int, int]:
        """Returns the Ulysses size as the ranks that share a row, and 1 since any count of micro-batches will do."""
        return self.ulysses_sequence_parallel_size, 1

    def forward_step(self, micro_batch: TensorDict, *arguments: Any, **options: Any) -> Any:
        """Runs verl's forward step on the real micro-batch in place of its placeholder."""
        return super().forward_step(self._real_micro_batch(micro_batch), *arguments, **options)  # type: ignore[misc]


class MegatronPacking(_Packing):
    engine_config: Any
    tf_config: Any

    def _packing_constraints(self, forward_only: bool) -> tuple[int, int] | None:
        """Returns the context-parallel size, and the number that must divide the count of micro-batches.

        It returns None, which leaves the packing to verl, where the engine reads single rows or trains with a MoE
        router loss.
        """
        from megatron.core import parallel_state

        engine, model = self.engine_config, self.tf_config
        reads_rows = (
            engine.dynamic_context_parallel
            or engine.router_replay.mode == "R2"
            or (engine.pad_bshd_to_minibatch_max and not engine.use_remove_padding)
        )
        balances = model.moe_aux_loss_coeff and model.moe_router_load_balancing_type != "none"
        has_router_loss = model.num_moe_experts and (balances or model.moe_z_loss_coeff)
        if reads_rows or (has_router_loss and not forward_only):
            return None
        is_virtual = (parallel_state.get_virtual_pipeline_model_parallel_world_size() or 1) > 1
        return engine.context_parallel_size, model.microbatch_group_size_per_vp_stage if is_virtual else 1

    def forward_step(self, batch_iter: Iterator[TensorDict], *arguments: Any, **options: Any) -> Any:
        """Runs verl's forward step on the real micro-batches in place of their placeholders."""
        return super().forward_step(map(self._real_micro_batch, batch_iter), *arguments, **options)  # type: ignore[misc]


# By the method that packs the batch, since an engine with a method of its own might read more than an outline has.
_PACKINGS: dict[str, tuple[type, ...]] = {
    "FSDPEngine.forward_backward_batch": (PromptSharing, FsdpPacking),
    "MegatronEngine.forward_backward_batch": (MegatronPacking,),
}


@cache
def _packing_model_type(model_type: str, backend: str) -> str:
    """Registers a subclass of verl's engine that uses our packing, and returns the model type that selects it."""
    engine = EngineRegistry.get_engine_cls(model_type, backend)
    if not (mixins := _PACKINGS.get(engine.forward_backward_batch.__qualname__)):
        logger.warning("%s is not an engine that we know, so verl's slower search makes its micro-batches.", engine)
        return model_type
    name, devices = f"brorl_{model_type}", list({"cuda", os.getenv("VERL_ENGINE_DEVICE") or get_device_name()})
    subclass = type(engine.__name__, (*mixins, engine), {"_model_type": model_type})
    EngineRegistry.register(name, backend, devices)(subclass)
    return name


class PackingWorker(TrainingWorker):
    """Runs one model, with our packing of micro-batches and our slicing of mini-batches."""

    def __init__(self, config: Any) -> None:
        model_type = _packing_model_type(config.model_type, config.engine_config.strategy)
        super().__init__(replace(config, model_type=model_type))

    def train_mini_batch(self, data: TensorDict) -> Any:
        """Runs verl's loop over mini-batches on only the rows' tokens and indices, which suffice to order them."""
        tu.maybe_fix_3d_position_ids(data)
        columns = {"input_ids": data["input_ids"], _INDEX: torch.arange(len(data))}
        self._rows: Slicer | None = Slicer(data)
        try:
            return super().train_mini_batch(tu.get_tensordict(columns, batch_options(data)))
        finally:
            self._rows = None

    def train_batch(self, data: TensorDict) -> Any:
        """Takes the mini-batch's full rows by their indices, and runs verl's training step on them."""
        assert self._rows
        # The model gets only micro-batches, which are copies.
        return super().train_batch(self._rows.take(data[_INDEX].tolist(), batch_options(data), may_share=True))
