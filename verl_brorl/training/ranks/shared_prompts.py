"""`brorl.share_prompts` on a rank: verl's FSDP engine computes each prompt of a micro-batch once.

verl's own code runs the model on the segments of a micro-batch as if they were rows. Their outputs are then laid out as
the real rows', so the loss sees no difference.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from tensordict import TensorDict
from torch import Tensor
from verl.utils import tensordict_utils as tu
from verl.utils.device import get_device_name

from verl_brorl.training.ranks import sharing_check
from verl_brorl.training.ranks.packing import Parts, fewest_parts
from verl_brorl.training.ranks.shared_attention import Layout, SharedAttention
from verl_brorl.training.ranks.slicing import Slicer, batch_options
from verl_brorl.training.store import unpack

SHARE_PROMPTS = "brorl_share_prompts"  # an option of a batch
_PROMPTS, _SEGMENTS = "brorl_prompts", "brorl_segments"
_TOKEN_MULTIPLE = 8  # a matrix product in 16 bits can be a tenth slower on another number of tokens


def get_shared_prompts(data: TensorDict) -> list[tuple[int, int]]:
    """Returns each row's prompt number and count of shared tokens, or nothing if the batch does not share prompts."""
    return list(map(tuple, data[_PROMPTS].tolist())) if _PROMPTS in data else []


def _number_prompts(data: TensorDict) -> Tensor:
    """Returns for each row a number that rows with equal prompts have in common, and the tokens that it can share.

    It compares tokens, since an agent's rows may differ in their prompts within a group. Each row keeps its prompt's
    last token, whose output is about that row's first response token. Padding rows share nothing, since no count of
    tokens includes them.
    """
    numbers: dict[bytes, int] = {}
    rows = zip(unpack(data["prompts"]), unpack(data["loss_mask"]), strict=True)
    prompts = [prompt.numpy()[: -1 if mask.any() else 0] for prompt, mask in rows]
    return torch.tensor([(numbers.setdefault(each.tobytes(), len(numbers)), len(each)) for each in prompts])


class Segments:
    """A micro-batch in the order of `shared_attention`: shared prompts, the rest of their rows, and the other rows."""

    def __init__(self, lengths: Sequence[int], prompts: Sequence[tuple[int, int]]) -> None:
        by_prompt, starts = defaultdict(list), [0, *accumulate(lengths)]
        for row, prompt in enumerate(prompts):
            by_prompt[prompt].append(row)
        groups = [(rows, shared) for (_, shared), rows in by_prompt.items() if shared and len(rows) > 1]
        in_groups = {row for rows, _ in groups for row in rows}
        spans = [(rows[0], 0, shared) for rows, shared in groups]  # each is a row, and a range of its positions
        spans += [(row, shared, lengths[row]) for rows, shared in groups for row in rows]
        spans += [(row, 0, length) for row, length in enumerate(lengths) if row not in in_groups]
        self.lengths = [end - first for _, first, end in spans]
        self.continuations = [sum(lengths[row] - shared for row in rows) for rows, shared in groups]
        # For each computed token, its place among the rows' tokens. And for each of those, the token computed for it.
        self.sources = np.concatenate([np.arange(first, end) + starts[row] for row, first, end in spans])
        self.places = np.zeros(starts[-1], dtype=np.int64)
        self.places[self.sources] = np.arange(len(self.sources))
        for (first, *others), shared in groups:
            for row in others:
                self.places[starts[row] :][:shared] = self.places[starts[first] :][:shared]

    @property
    def saved_tokens(self) -> int:
        """Returns how many tokens need not be computed because prompts are shared."""
        return len(self.places) - len(self.sources)

    def to_segment_batch(self, micro_batch: TensorDict) -> TensorDict:
        """Returns what verl's engine needs to run the model, with a row for each segment and one of padding."""
        device, padding = micro_batch["input_ids"].device, -len(self.sources) % _TOKEN_MULTIPLE
        sources = torch.tensor(np.pad(self.sources, (0, padding)), device=device)
        lengths = [*self.lengths, padding] if padding else self.lengths
        offsets = torch.tensor([0, *accumulate(lengths)], device=device)
        columns = {
            name: torch.nested.nested_tensor_from_jagged(micro_batch[name].values()[sources], offsets)
            for name in ("input_ids", "position_ids")
        }
        return tu.get_tensordict(columns, batch_options(micro_batch) | {"use_remove_padding": True})

    def to_row_outputs(self, outputs: dict[str, Any], micro_batch: TensorDict) -> dict[str, Tensor]:
        """Lays the model's per-segment outputs out as the original rows', with a shared prompt's copied to each."""
        offsets = micro_batch["input_ids"].offsets()
        places = torch.tensor(self.places, device=offsets.device)
        return {
            name: torch.nested.nested_tensor_from_jagged(column.values()[places], offsets)
            for name, column in outputs.items()
        }


def _build_segments(rows: list[int], lengths: list[int], prompts: list[tuple[int, int]]) -> Segments:
    """Returns the layout of shared prompts and continuations for a micro-batch of these rows."""
    return Segments([lengths[row] for row in rows], [prompts[row] for row in rows])


def _row_lengths(data: TensorDict) -> list[int]:
    return data["input_ids"].offsets().diff().tolist()


class PromptSharing:
    """A mixin that computes shared prompts once. It goes before `FsdpPacking` and one of verl's FSDP engines."""

    module: Any
    saved_tokens = 0  # since the driver last asked
    _attention: SharedAttention | None = None  # while it is in use
    _checked: frozenset[bool] = frozenset()  # the values of `forward_only` that have passed the check

    def forward_backward_batch(self, data: TensorDict, loss_function: Any, forward_only: bool = False) -> Any:
        """Runs verl's method with shared prompts if the batch asks for that, after checking sharing the first time."""
        run = super().forward_backward_batch  # type: ignore[misc]
        if not tu.get(data, SHARE_PROMPTS):
            return run(data, loss_function, forward_only)
        data[_PROMPTS] = _number_prompts(data)
        if forward_only not in self._checked:
            self._check_first_micro_batch(data, forward_only)
        return self._call_with_sharing(run, data, loss_function, forward_only)

    def _call_with_sharing(self, function: Any, *arguments: Any) -> Any:
        """Calls the function while the model uses the attention for shared prompts, and returns its result."""
        self._attention = SharedAttention()
        try:
            with self._attention.used_by(self.module.config):
                return function(*arguments)
        finally:
            self._attention = None

    def prepare_model_inputs(self, micro_batch: TensorDict) -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns verl's model inputs, built from segments that hold each prompt once while sharing is on."""
        prepare = super().prepare_model_inputs  # type: ignore[misc]
        if self._attention is None:
            return prepare(micro_batch)
        segments = Segments(_row_lengths(micro_batch), get_shared_prompts(micro_batch))
        inputs, for_outputs = prepare(batch := segments.to_segment_batch(micro_batch))
        padding = inputs["input_ids"].shape[-1] - len(segments.sources)  # ours and verl's
        lengths = [*segments.lengths, padding] if padding else segments.lengths
        self._attention.layout = Layout(lengths, segments.continuations, inputs["input_ids"].device)
        self.saved_tokens += segments.saved_tokens
        return inputs, for_outputs | {_SEGMENTS: (segments, batch)}

    def prepare_model_outputs(
        self, output: Any, output_args: dict[str, Any], micro_batch: TensorDict, **options: Any
    ) -> dict[str, Tensor]:
        """Returns verl's model outputs, laid out as the original rows' if the inputs were segments."""
        prepare = super().prepare_model_outputs  # type: ignore[misc]
        if _SEGMENTS not in output_args:
            return prepare(output, output_args, micro_batch, **options)
        segments, batch = output_args[_SEGMENTS]
        return segments.to_row_outputs(prepare(output, output_args, batch, **options), micro_batch)

    def _check_first_micro_batch(self, data: TensorDict, forward_only: bool) -> None:
        """Computes a micro-batch with and without shared prompts, and raises if the results differ.

        Each rank takes its first that shares anything. If no rank has one, the check waits for a later batch.
        """
        lengths, prompts, is_dynamic = _row_lengths(data), get_shared_prompts(data), tu.get(data, "use_dynamic_bsz")
        parts: Parts | None = self._pack(data, forward_only)  # type: ignore[attr-defined]
        if not parts:
            size = 1 if is_dynamic else data["micro_batch_size_per_gpu"]
            parts = [list(range(first, first + size)) for first in range(0, len(data), size)]
        sharing = (part for part in parts if _build_segments(part, lengths, prompts).saved_tokens)
        first = next(sharing, None)
        rows = first or parts[0]
        unshared_parts = [rows]
        if is_dynamic and first:  # without sharing, its rows may be many times the limit
            cut = fewest_parts([lengths[row] for row in rows], data["max_token_len_per_gpu"])
            unshared_parts = [[rows[index] for index in part] for part in cut]
        max_of_ranks = torch.tensor([first is not None, len(unshared_parts)], device=get_device_name())
        dist.all_reduce(max_of_ranks, dist.ReduceOp.MAX)
        any_rank_shares, calls = max_of_ranks.tolist()
        if not any_rank_shares:
            return
        slicer, options, saved_tokens = Slicer(data), batch_options(data), self.saved_tokens
        batches = [slicer.take(part, options) for part in unshared_parts]
        expected = sharing_check.run_probe(self, batches, calls, forward_only)
        together = slicer.take([row for part in unshared_parts for row in part], options)
        actual = self._call_with_sharing(sharing_check.run_probe, self, [together], 1, forward_only)
        sharing_check.require_equal(actual, expected)
        self._checked, self.saved_tokens = self._checked | {forward_only}, saved_tokens
