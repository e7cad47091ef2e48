"""Takes rows out of one of verl's batches."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from tensordict import NonTensorData, TensorDict
from torch import Tensor
from verl.utils import tensordict_utils as tu


def batch_options(data: TensorDict) -> dict[str, Any]:
    """Returns the non-tensor entries of one of verl's batches, which hold for all of its rows."""
    return {name: entry.data for name, entry in data.items() if isinstance(entry, NonTensorData)}


class _Tokens:
    """A field with one number for each token. It holds no tensor for a row, since many objects slow Python's GC."""

    def __init__(self, column: Tensor) -> None:
        self._values, self._starts = column.values(), column.offsets().tolist()  # type: ignore[attr-defined]

    def take(self, indices: list[int], share: bool) -> Tensor:
        """Returns these rows as a jagged tensor: a view of consecutive rows with `share`, and otherwise a copy."""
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
            if isinstance(column, NonTensorData):
                continue
            if not (isinstance(column, Tensor) and column.is_nested):
                self._regular[name] = column
            elif column.dim() == 2:
                self._tokens[name] = _Tokens(column)
            else:
                self._ragged[name] = column.unbind(), column._ragged_idx  # type: ignore[attr-defined]

    def take(self, indices: list[int], options: dict[str, Any], may_share: bool = False) -> TensorDict:
        """Returns a batch of the rows at these indices, with these options.

        With `may_share`, consecutive rows are not copied, so the caller must not write to them.
        """
        share = may_share and indices == list(range(indices[0], indices[-1] + 1))
        columns = {name: column[indices] for name, column in self._regular.items()}
        columns |= {name: tokens.take(indices, share) for name, tokens in self._tokens.items()}
        for name, (rows, dimension) in self._ragged.items():
            columns[name] = tu.nested_tensor_from_tensor_list([rows[index] for index in indices], dimension)
        return TensorDict(columns | {name: NonTensorData(value) for name, value in options.items()}, len(indices))
