"""Builds the batches that verl's engine and loss read, from the driver's `Work`, which only names rows.

What follows from a row's tokens and numbers is made here, on the rank that needs it, and is never stored.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import ray
import torch
from tensordict import TensorDict
from torch import Tensor
from verl.single_controller.base.decorator import make_nd_compute_dataproto_dispatch_fn
from verl.utils import tensordict_utils as tu

from verl_brorl.rows import TrainRow
from verl_brorl.training import store
from verl_brorl.training.ranks import loss

ACCEPTED = "brorl_accepted"  # the tokens that rejection sampling leaves, if it is on

_MODEL_FIELDS = ("input_ids", "position_ids", "multi_modal_inputs", "routed_experts")
_LOSS_FIELDS = ("ref_log_prob", "rollout_is_weights", "teacher_ids", "teacher_logprobs", ACCEPTED)


@dataclass
class Work:
    """The rows that the driver hands to the ranks, without their tokens."""

    rows: Sequence[TrainRow]  # an equal part for each data-parallel rank, in the ranks' order
    layout: Sequence[int]  # the data-parallel rank of each process
    extra_info: dict[str, Any] = field(default_factory=dict)  # options for verl's engine, named as in verl's batches

    def split(self, ranks: int) -> list[Self]:
        """Returns one copy of this work for each data-parallel rank, with an equal run of the rows."""
        size, remainder = divmod(len(self.rows), ranks)
        if remainder:
            raise ValueError(f"{len(self.rows)} rows cannot be shared equally by {ranks} ranks.")
        return [replace(self, rows=self.rows[rank * size : (rank + 1) * size]) for rank in range(ranks)]


def dispatch_by_rank(role: str, collect_fn: Any = None) -> dict[str, Any]:
    """Returns a verl dispatch mode that sends each rank its part of a `Work`, and dispatches other batches as verl."""
    verl_mode = make_nd_compute_dataproto_dispatch_fn(role)

    def dispatch(group: Any, work: Any) -> Any:
        if not isinstance(work, Work):
            return verl_mode["dispatch_fn"](group, work)
        parts = [ray.put(part) for part in work.split(max(work.layout) + 1)]
        return ([parts[rank] for rank in work.layout],), {}

    return verl_mode | {"dispatch_fn": dispatch} | ({"collect_fn": collect_fn} if collect_fn else {})


@dataclass(kw_only=True)
class UpdateWork(Work):
    mini_batch_rows: int
    old_field: str  # the field that holds the old log-probabilities
    has_experts: bool
    weighs_rows: bool
    weight_divisor: float = 1.0  # of the importance weights


def _jagged(tensors: list[Tensor]) -> Tensor:
    return torch.nested.as_nested_tensor(tensors, layout=torch.jagged)


def _loss_masks(rows: Sequence[TrainRow]) -> list[Tensor]:
    """Returns each row's loss mask: the stored one where it has one, and otherwise all ones."""
    ones = torch.ones(max(row.response_len for row in rows), dtype=torch.int64)
    masked = [row for row in rows if row.is_masked]
    stored = iter(store.unpack(store.fetch(masked, "loss_mask")["loss_mask"]) if masked else ())
    return [next(stored) if row.is_masked else ones[: row.response_len] for row in rows]


def build_model_batch(rows: Sequence[TrainRow], options: dict[str, Any], *extra_fields: str) -> TensorDict:
    """Fetches the rows' tokens, and returns the batch for verl's engine, with masks, positions and these options."""
    data = store.fetch(rows, *_MODEL_FIELDS, *extra_fields)
    sequences = list(zip(store.unpack(data["input_ids"]), rows, strict=True))
    data["prompts"] = _jagged([ids[: row.prompt_len] for ids, row in sequences])
    data["responses"] = _jagged([ids[row.prompt_len :] for ids, row in sequences])
    data["loss_mask"] = _jagged(masks := _loss_masks(rows))
    if ACCEPTED in data:
        data["response_mask"] = data.pop(ACCEPTED).long()
    else:
        data["response_mask"] = _jagged(
            [mask * 0 if row.is_expert else mask for mask, row in zip(masks, rows, strict=True)]
        )
    if "position_ids" not in data:  # only a multi-modal model's are stored
        positions = torch.arange(max(row.seq_len for row in rows))
        data["position_ids"] = _jagged([positions[: row.seq_len] for row in rows])
    for name, value in options.items():
        tu.assign_non_tensor_data(data, name, value)
    return data


def build_update_batch(work: UpdateWork) -> TensorDict:
    """Returns the batch for an actor update: the model's inputs, old log-probabilities, advantages and row weights."""
    rows = work.rows
    teacher = ["rollout_log_probs"] if any(row.has_teacher for row in rows) else []
    # verl's `global_batch_size`, the denominator of means over sequences, stays that of the full batch.
    options = work.extra_info | {"mini_batch_size": work.mini_batch_rows}
    data = build_model_batch(rows, options, *{work.old_field, *_LOSS_FIELDS, *teacher})
    data["old_log_probs"] = data[work.old_field]
    if work.weight_divisor != 1:
        data["rollout_is_weights"] = data["rollout_is_weights"] / work.weight_divisor
    # As in verl, 0 outside the response mask; but an expert's tokens, all outside it, keep theirs.
    masks = zip(store.unpack(data["loss_mask"]), store.unpack(data["response_mask"]), rows, strict=True)
    data["advantages"] = _jagged(
        [(loss_mask if row.is_expert else mask) * float(row.advantage) for loss_mask, mask, row in masks]
    )
    if work.has_experts:
        data[loss.IS_EXPERT] = torch.tensor([row.is_expert for row in rows])
        data[loss.HAS_TEACHER] = torch.tensor([row.has_teacher for row in rows])
    if work.weighs_rows:
        data[loss.ROW_WEIGHT] = torch.tensor([row.weight for row in rows])
        data[loss.TOKEN_DENOMINATOR] = torch.tensor([row.token_denominator for row in rows])
    return data
