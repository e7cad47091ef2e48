"""verl's FSDP and Megatron engines, with our packing in place of verl's search for dynamic micro-batches.

An engine makes its micro-batches itself. So it gets an outline that has one row for each of ours, and takes those one
by one. Each is exchanged for the real micro-batch just before the model runs.
"""

import heapq
import logging
import math
import os
from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from tensordict import NonTensorData, TensorDict
from torch import Tensor
from verl.utils import tensordict_utils as tu
from verl.utils.device import get_device_name
from verl.utils.seqlen_balancing import restore_dynamic_batch
from verl.workers.engine import EngineRegistry
from verl.workers.engine_workers import TrainingWorker

from verl_brorl.training.store import unpack

logger = logging.getLogger(__name__)

Parts = list[list[int]]  # each micro-batch's rows, by their indices

_PARTNERS = 16  # an overfull micro-batch may swap rows with this many of the emptiest

LOSS_IS_ROW_ADDITIVE = "brorl_loss_is_row_additive"  # an option of a batch; without it, training keeps verl's packing
_INDEX = "brorl_index"


# Packs a rank's rows into few micro-batches under a limit on tokens, in time nearly linear in the rows. verl tries one
# count after another, each at a cost of rows times count.


def fewest_parts(lengths: Sequence[int], limit: int) -> Parts:
    """Best fit suits mixed lengths, and even loads suit similar ones. No row may be longer than the limit."""
    best = _best_fit(lengths, limit)
    too_few = math.ceil(sum(lengths) / limit) - 1
    count = len(best) - 1  # best fit is seldom beaten, and one failure shows that
    while count > too_few:
        if parts := _even_loads(lengths, limit, count):
            best = parts
        else:
            too_few = count
        count = (too_few + len(best)) // 2
    return best


def spread(lengths: Sequence[int], limit: int, fewest: Parts, count: int) -> Parts:
    """Exactly `count` micro-batches, since all ranks need as many. The heaviest are in the middle, as in verl."""
    parts = _even_loads(lengths, limit, count) or _split(fewest, count)
    # In this order the ranks, which wait for each other, have similar work at each time. Attention is quadratic.
    parts.sort(key=lambda part: sum(lengths[row] * (24576 + lengths[row]) for row in part), reverse=True)
    return [sorted(part) for part in parts[::2][::-1] + parts[1::2]]


def _longest_first(lengths: Sequence[int]) -> list[int]:
    return sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)


def _best_fit(lengths: Sequence[int], limit: int) -> Parts:
    parts: Parts = []
    rooms: list[tuple[int, int]] = []  # sorted: the tokens that a part has left, and its number
    for row in _longest_first(lengths):
        if (index := bisect_left(rooms, (lengths[row], 0))) < len(rooms):
            room, number = rooms.pop(index)
        else:
            room, number = limit, len(parts)
            parts.append([])
        parts[number].append(row)
        insort(rooms, (room - lengths[row], number))
    return parts


def _even_loads(lengths: Sequence[int], limit: int, count: int) -> Parts | None:
    """Each row joins the emptiest part. Swaps then relieve the overfull ones, or else there is no result."""
    parts: Parts = [[] for _ in range(count)]
    loads = [(0, number) for number in range(count)]
    for row in _longest_first(lengths):
        load, number = loads[0]
        parts[number].append(row)
        heapq.heapreplace(loads, (load + lengths[row], number))
    loads.sort()
    while loads[-1][0] > limit:
        load, full = loads.pop()
        if not (swap := _best_swap(lengths, parts, full, load, loads[:_PARTNERS])):
            return None
        index, given, taken = swap
        (other_load, other), moved = loads.pop(index), lengths[given] - lengths[taken]
        parts[full][parts[full].index(given)], parts[other][parts[other].index(taken)] = taken, given
        insort(loads, (load - moved, full))
        insort(loads, (other_load + moved, other))
    return parts


def _best_swap(
    lengths: Sequence[int], parts: Parts, full: int, load: int, partners: list[tuple[int, int]]
) -> tuple[int, int, int] | None:
    """The partner's index and the two rows whose swap most lowers the heavier of the two parts, if any lowers it."""
    best, lowest = None, load
    for index, (other_load, other) in enumerate(partners):
        theirs = sorted(parts[other], key=lengths.__getitem__)
        for given in parts[full]:
            ideal = bisect_left(theirs, lengths[given] - (load - other_load) / 2, key=lengths.__getitem__)
            for taken in theirs[max(0, ideal - 1) : ideal + 1]:
                moved = lengths[given] - lengths[taken]
                if (heavier := max(load - moved, other_load + moved)) < lowest:
                    best, lowest = (index, given, taken), heavier
    return best


def _split(fewest: Parts, count: int) -> Parts:
    """Halves the parts with the most rows."""
    heap = [(-len(part), part) for part in fewest]
    heapq.heapify(heap)
    while len(heap) < count:
        _, part = heapq.heappop(heap)
        for half in part[::2], part[1::2]:
            heapq.heappush(heap, (-len(half), half))
    return [part for _, part in heap]


def options_of(data: TensorDict) -> dict[str, Any]:
    """The entries that verl keeps in a batch and that hold for all of its rows."""
    return {name: entry.data for name, entry in data.items() if isinstance(entry, NonTensorData)}


class _Tokens:
    """A field with one number for each token. It holds no tensor for a row, since many objects slow Python's GC."""

    def __init__(self, column: Tensor) -> None:
        self._values, self._starts = column.values(), column.offsets().tolist()  # type: ignore[attr-defined]

    def take(self, indices: list[int], share: bool) -> Tensor:
        starts = self._starts
        lengths = [starts[index + 1] - starts[index] for index in indices]
        if share:
            values = self._values[starts[indices[0]] : starts[indices[-1] + 1]]
        else:
            values = torch.cat([self._values[starts[index] : starts[index + 1]] for index in indices])
        offsets = torch.tensor([0, *accumulate(lengths)], device=values.device)
        return torch.nested.nested_tensor_from_jagged(values, offsets, min_seqlen=min(lengths), max_seqlen=max(lengths))


class Slicer:
    """Takes rows out of a batch in time that grows with the rows taken. verl unpacks the whole batch each time."""

    def __init__(self, data: TensorDict) -> None:
        self._tokens: dict[str, _Tokens] = {}
        self._ragged: dict[str, tuple[Sequence[Tensor], int]] = {}  # the rows, and the dimension in which they differ
        self._regular: dict[str, Any] = {}
        for name, column in data.items():
            if not (isinstance(column, Tensor) and column.is_nested):
                if not isinstance(column, NonTensorData):
                    self._regular[name] = column
            elif column.dim() == 2:
                self._tokens[name] = _Tokens(column)
            else:
                self._ragged[name] = column.unbind(), column._ragged_idx  # type: ignore[attr-defined]

    def take(self, indices: list[int], options: dict[str, Any], may_share: bool = False) -> TensorDict:
        """With `may_share`, consecutive rows are not copied, so the caller must not write to them."""
        share = may_share and indices == list(range(indices[0], indices[-1] + 1))
        columns = {name: column[indices] for name, column in self._regular.items()}
        columns |= {name: tokens.take(indices, share) for name, tokens in self._tokens.items()}
        for name, (rows, dimension) in self._ragged.items():
            columns[name] = tu.nested_tensor_from_tensor_list([rows[index] for index in indices], dimension)
        return TensorDict(columns | {name: NonTensorData(value) for name, value in options.items()}, len(indices))


class _Packing:
    """Goes before one of verl's engines."""

    _model_type: str
    _packed: tuple[Slicer, Parts] | None = None

    def __init__(self, *, model_config: Any, **configs: Any) -> None:
        model_config.model_type = self._model_type  # verl has put there the name under which this class is registered
        super().__init__(model_config=model_config, **configs)  # type: ignore[call-arg]

    def _layout(self, forward_only: bool) -> tuple[int, int] | None:
        """The ranks that share a row, and the number that must divide the count. None leaves the packing to verl."""
        raise NotImplementedError

    def forward_backward_batch(self, data: TensorDict, loss_function: Any, forward_only: bool = False) -> Any:
        run = super().forward_backward_batch  # type: ignore[misc]
        if not (parts := self._pack(data, forward_only)):
            return run(data, loss_function, forward_only)
        self._packed = Slicer(data), parts
        try:
            output = run(_outline(data, parts), loss_function, forward_only)
        finally:
            self._packed = None
        for name, column in output.get("model_output", {}).items():
            output["model_output"][name] = restore_dynamic_batch(column, parts)
        return output

    def _pack(self, data: TensorDict, forward_only: bool) -> Parts | None:
        may_pack = tu.get(data, "use_dynamic_bsz") and (forward_only or tu.get(data, LOSS_IS_ROW_ADDITIVE))
        if not (may_pack and (layout := self._layout(forward_only))):
            return None
        sharing, multiple = layout
        lengths, limit = data["input_ids"].offsets().diff().tolist(), data["max_token_len_per_gpu"] * sharing
        fewest = fewest_parts(lengths, limit) if max(lengths) <= limit else []
        # A count above the rows cannot be met. All ranks then go on to verl's search, which says why.
        needed = torch.tensor(len(fewest) or len(lengths) + 1, device=get_device_name())
        dist.all_reduce(needed, dist.ReduceOp.MAX, self.get_data_parallel_group())  # type: ignore[attr-defined]
        count = int(needed) + -int(needed) % multiple
        return spread(lengths, limit, fewest, count) if count <= len(lengths) else None

    def _real(self, micro_batch: TensorDict) -> TensorDict:
        if self._packed is None:
            return micro_batch
        rows, parts = self._packed
        return rows.take(parts[int(micro_batch[_INDEX])], options_of(micro_batch))


def _outline(data: TensorDict, parts: Parts) -> TensorDict:
    """The engines read no more of a batch than the sums of these two masks, for the loss's denominators."""
    of_row = {
        "loss_mask": torch.stack([mask.sum() for mask in unpack(data["loss_mask"])]),
        "attention_mask": data["input_ids"].offsets().diff(),
    }
    columns = {name: torch.stack([sums[part].sum() for part in parts]) for name, sums in of_row.items()}
    options = options_of(data) | {"use_dynamic_bsz": False, "micro_batch_size_per_gpu": 1}
    return tu.get_tensordict(columns | {_INDEX: torch.arange(len(parts))}, options)


class FsdpPacking(_Packing):
    ulysses_sequence_parallel_size: int

    def _layout(self, forward_only: bool) -> tuple[int, int]:
        return self.ulysses_sequence_parallel_size, 1

    def forward_step(self, micro_batch: TensorDict, *arguments: Any, **options: Any) -> Any:
        return super().forward_step(self._real(micro_batch), *arguments, **options)  # type: ignore[misc]


class MegatronPacking(_Packing):
    engine_config: Any
    tf_config: Any

    def _layout(self, forward_only: bool) -> tuple[int, int] | None:
        from megatron.core import parallel_state

        engine, model = self.engine_config, self.tf_config
        reads_rows = (
            engine.dynamic_context_parallel
            or engine.router_replay.mode == "R2"
            or (engine.pad_bshd_to_minibatch_max and not engine.use_remove_padding)
        )
        balances = model.moe_aux_loss_coeff and model.moe_router_load_balancing_type != "none"
        has_loss_of_its_own = model.num_moe_experts and (balances or model.moe_z_loss_coeff)
        if reads_rows or (has_loss_of_its_own and not forward_only):
            return None
        is_virtual = (parallel_state.get_virtual_pipeline_model_parallel_world_size() or 1) > 1
        return engine.context_parallel_size, model.microbatch_group_size_per_vp_stage if is_virtual else 1

    def forward_step(self, batch_iter: Iterator[TensorDict], *arguments: Any, **options: Any) -> Any:
        return super().forward_step(map(self._real, batch_iter), *arguments, **options)  # type: ignore[misc]


# By the method that packs the batch, since an engine with a method of its own might read more than an outline has.
_PACKINGS = {
    "FSDPEngine.forward_backward_batch": FsdpPacking,
    "MegatronEngine.forward_backward_batch": MegatronPacking,
}


@cache
def _packing_model_type(model_type: str, backend: str) -> str:
    """Registers a subclass of the engine that verl would choose, and returns the name that selects it."""
    engine = EngineRegistry.get_engine_cls(model_type, backend)
    if not (mixin := _PACKINGS.get(engine.forward_backward_batch.__qualname__)):
        logger.warning("%s is not an engine that we know, so verl's slower search makes its micro-batches.", engine)
        return model_type
    name, devices = f"brorl_{model_type}", list({"cuda", os.getenv("VERL_ENGINE_DEVICE") or get_device_name()})
    EngineRegistry.register(name, backend, devices)(type(engine.__name__, (mixin, engine), {"_model_type": model_type}))
    return name


class PackingWorker(TrainingWorker):
    """Runs one model, with our packing of micro-batches and our slicing of mini-batches."""

    def __init__(self, config: Any) -> None:
        model_type = _packing_model_type(config.model_type, config.engine_config.strategy)
        super().__init__(replace(config, model_type=model_type))

    def train_mini_batch(self, data: TensorDict) -> Any:
        """verl orders and counts the rows, for which it needs only their tokens."""
        tu.maybe_fix_3d_position_ids(data)
        columns = {"input_ids": data["input_ids"], _INDEX: torch.arange(len(data))}
        self._rows: Slicer | None = Slicer(data)
        try:
            return super().train_mini_batch(tu.get_tensordict(columns, options_of(data)))
        finally:
            self._rows = None

    def train_batch(self, data: TensorDict) -> Any:
        assert self._rows
        # The model gets only micro-batches, which are copies.
        return super().train_batch(self._rows.take(data[_INDEX].tolist(), options_of(data), may_share=True))
