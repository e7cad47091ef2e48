"""Access to the rows in TransferQueue, as tensors and as text."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import transfer_queue as tq
from tensordict import TensorDict
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transfer_queue import KVBatchMeta
from verl.utils import tensordict_utils as tu

from verl_brorl.rows import TRAIN, Row, TrainRow, to_nested_tensor

# Padding included. The CPU's cache holds a chunk of this size, which makes work on it several times faster.
CHUNK_TOKENS = 1 << 16
CHUNK_ROWS = 1024

AnyRow = TypeVar("AnyRow", bound=Row)


def train_rows(batch: KVBatchMeta) -> list[TrainRow]:
    """Returns a `TrainRow` for each sample of verl's batch, built from its tag. Padding rows get no score or tokens."""
    rows = [TrainRow.from_tag(key, tag) for key, tag in zip(batch.keys, batch.tags, strict=True)]
    for row in rows:
        if row.is_padding:  # verl clones the rest of another row's tag
            row.loss_tokens, row.score, row.is_expert, row.has_teacher = 0, 0.0, False, False
        row.reward = row.score
        row.policy_tokens = 0 if row.is_expert else row.loss_tokens
    return rows


def chunk_by_length(rows: Sequence[AnyRow]) -> Iterator[list[AnyRow]]:
    """Yields the rows in bounded chunks of similar length, so that padding a chunk adds little."""
    chunk: list[AnyRow] = []
    for row in sorted(rows, key=lambda row: row.seq_len):
        if chunk and (len(chunk) == CHUNK_ROWS or (len(chunk) + 1) * row.seq_len > CHUNK_TOKENS):
            yield chunk
            chunk = []
        chunk.append(row)
    if chunk:
        yield chunk


def fetch(rows: Sequence[Row], *fields: str, partition: str = TRAIN) -> TensorDict:
    """Reads these fields of the rows from TransferQueue."""
    return repack_positions(tq.kv_batch_get([row.key for row in rows], partition, list(fields)))


def repack_positions(data: TensorDict) -> TensorDict:
    """Repacks a multi-modal model's 3-D `position_ids` in place as ragged in the token dimension, and returns `data`.

    TransferQueue packs rows of one length as ragged in their first dimension, which suits every other field.
    """
    positions = data.get("position_ids", None)
    if positions is not None and positions.dim() == 3 and positions._ragged_idx != 2:
        data["position_ids"] = tu.nested_tensor_from_tensor_list(list(positions.unbind()), ragged_idx=2)
    return data


def unpack(field: Tensor) -> list[Tensor]:
    """Splits a jagged tensor into one tensor per row."""
    return list(field.values().split(field.offsets().diff().tolist()))  # type: ignore[attr-defined]


def pad(tensors: list[Tensor]) -> Tensor:
    """Stacks the tensors into one, padded with zeros on the right."""
    return pad_sequence(tensors, batch_first=True)


def unpad(padded: Tensor, rows: Sequence[Row]) -> list[Tensor]:
    """Cuts each line of a padded tensor back to its row's response length."""
    return [values[: row.response_len] for values, row in zip(padded, rows, strict=True)]


def write(rows: Sequence[Row], **fields: list[Tensor]) -> None:
    """Stores per-token fields of the rows in TransferQueue."""
    packed = {name: to_nested_tensor(field) for name, field in fields.items()}
    tq.kv_batch_put([row.key for row in rows], TRAIN, TensorDict(packed, batch_size=len(rows)))


def clear(rows: Sequence[Row]) -> None:
    """Deletes the rows from TransferQueue."""
    if rows:
        tq.kv_clear([row.key for row in rows], TRAIN)


class Transcript(NamedTuple):
    prompt: str
    response: str
    ground_truth: Any


def read_transcripts(rows: Sequence[Row], partition: str, tokenizer: Any) -> list[Transcript]:
    """Reads the rows from TransferQueue, and returns each one's decoded prompt, response and ground truth."""
    decoded = []
    for first in range(0, len(rows), CHUNK_ROWS):
        chunk = rows[first : first + CHUNK_ROWS]
        data = fetch(chunk, "input_ids", "reward_model", partition=partition)
        ground_truths = [item.get("ground_truth") for item in data["reward_model"]] if "reward_model" in data else None
        for index, (row, ids) in enumerate(zip(chunk, unpack(data["input_ids"]), strict=True)):
            parts = ids[: row.prompt_len], ids[row.prompt_len :]
            prompt, response = (tokenizer.decode(part, skip_special_tokens=True) for part in parts)
            ground_truth = ground_truths[index] if ground_truths else None
            # Interned, since a group's rows share their prompt.
            decoded.append(Transcript(sys.intern(prompt), response, ground_truth))
    return decoded
