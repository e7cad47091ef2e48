"""A finished rollout or an expert trace as tensors, and its way into TransferQueue."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transfer_queue as tq
from tensordict import NonTensorStack, TensorDict
from verl.experimental.agent_loop import AgentLoopOutput

from verl_brorl.rollout.results import Fault, Reward
from verl_brorl.rollout.reward_input import Turn
from verl_brorl.rows import Row, ragged

_SPECULATION = ("spec_num_draft_tokens", "spec_num_accepted_tokens", "spec_num_verify_steps")


@dataclass
class Trajectory:
    """One entry of `rows`, `fields` and `turns` for each output. Single-turn rollouts and experts have one."""

    rows: list[Row]
    fields: list[dict[str, Any]]
    turns: list[Turn]
    reward: Reward | Fault | None = None
    is_unfinished: bool = False
    unanswered: AgentLoopOutput | None = None  # its prompt, if experts may need it


def _tensor(values: Sequence[float], dtype: type) -> torch.Tensor:
    # Several times faster than torch.tensor on a long list.
    return torch.from_numpy(np.fromiter(values, dtype, len(values)))


def token_fields(output: AgentLoopOutput) -> dict[str, Any]:
    """What is stored of a text-only row. The model workers derive the other fields of verl's from these."""
    fields = {
        "input_ids": _tensor(output.prompt_ids + output.response_ids, np.int64),
        "loss_mask": _tensor(output.response_mask, np.int64),
    }
    if output.response_logprobs is not None:
        fields["rollout_log_probs"] = _tensor(output.response_logprobs, np.float32)
    if output.routed_experts is not None or "teacher_ids" in output.extra_fields:
        stock = output.as_dict()
        fields |= {name: stock[name] for name in ("routed_experts", "teacher_ids", "teacher_logprobs") if name in stock}
        for name in ("teacher_ids", "teacher_logprobs"):
            output.extra_fields.pop(name, None)
    return fields


def stock_fields(row: Row, fields: dict[str, Any]) -> dict[str, Any]:
    """The further tensors that verl's own stages read."""
    return {
        "prompts": fields["input_ids"][: row.prompt_len],
        "responses": fields["input_ids"][row.prompt_len :],
        "response_mask": fields["loss_mask"] * (not row.is_expert),
        "position_ids": fields.get("position_ids", torch.arange(row.seq_len)),
    }


def describe(uid: str, number: int, index: int, output: AgentLoopOutput, step: int, is_final: bool) -> Row:
    extra = output.extra_fields
    oldest, newest = extra.get("min_global_steps"), extra.get("max_global_steps")
    return Row(
        uid,
        number,
        index,
        prompt_len=len(output.prompt_ids),
        response_len=len(output.response_ids),
        loss_tokens=sum(output.response_mask),
        num_turns=output.num_turns,
        global_steps=step,
        # A row that does not say which weights wrote it, such as an expert, counts as the latest weights' work.
        min_global_steps=step - 1 if oldest is None else oldest,
        max_global_steps=step - 1 if newest is None else newest,
        is_final=is_final,
        speculation=[int(extra[name]) for name in _SPECULATION] if _SPECULATION[0] in extra else None,
    )


async def store(partition: str, rows: list[Row], fields: list[dict[str, Any]]) -> None:
    """One write for all rows. As in a read, only the fields that every row has count."""
    columns = {name: [row[name] for row in fields] for name in fields[0] if all(name in row for row in fields)}
    packed = {
        name: ragged(values) if isinstance(values[0], torch.Tensor) else NonTensorStack(*values)
        for name, values in columns.items()
    }
    await tq.async_kv_batch_put(
        keys=[row.key for row in rows],
        partition_id=partition,
        fields=TensorDict(packed, batch_size=len(rows)),
        tags=[row.tag() for row in rows],
    )
