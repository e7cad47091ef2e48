"""Causal attention over packed rows that share their prompts, from two calls of torch's flash attention.

The tokens stand in segments: first the shared prompts, then the rows that continue them, and last any other rows. One
call attends causally within each segment. In the other, all rows of a prompt attend to that prompt. The two results are
merged by their log-sum-exp, so no mask is built and no key is copied.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

_NAME = "brorl_shared_prompts"
_aten = torch.ops.aten


class Spans:
    """Pairs of a span of queries and the span of keys that they read, as variable-length attention takes them."""

    def __init__(self, queries: Sequence[int], keys: Sequence[int], is_causal: bool, device: torch.device) -> None:
        """Takes the lengths of the query spans and of their key spans."""
        query_edges, key_edges = [0, *accumulate(queries)], [0, *accumulate(keys)]
        pairs = zip(pairwise(query_edges), pairwise(key_edges), strict=True)
        self._slices = [(slice(*query_span), slice(*key_span)) for query_span, key_span in pairs]
        starts = [torch.tensor(edges, dtype=torch.int32, device=device) for edges in (query_edges, key_edges)]
        self._varlen, self._is_causal = (*starts, max(queries), max(keys), 0.0, is_causal), is_causal

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> tuple[Tensor, Tensor]:
        """Runs flash attention on each pair of spans, and returns the output and the log-sum-exp.

        The inputs and the output are (tokens, heads, width), and the log-sum-exp is (tokens, heads).
        """
        if query.device.type != "cpu":
            output, lse, *_ = _aten._flash_attention_forward(query, key, value, *self._varlen, False, scale=scale)
            return output, lse.T
        kernel = _aten._scaled_dot_product_flash_attention_for_cpu
        results = [
            kernel(*_heads_first(query[rows], key[keys], value[keys]), 0.0, self._is_causal, scale=scale)
            for rows, keys in self._slices
        ]
        output, lse = _concat_tokens_first(results)
        return output, lse

    def gradients(
        self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor, scale: float | None
    ) -> Sequence[Tensor]:
        """Returns the gradients of query, key and value. Given the merged `output` and `lse`, each call's is exact."""
        if query.device.type != "cpu":
            no_dropout = torch.zeros(2, dtype=torch.uint64, device=query.device), torch.empty(0, device=query.device)
            tensors = grad, query, key, value, output, lse.T.contiguous()
            return _aten._flash_attention_backward(*tensors, *self._varlen, *no_dropout, scale=scale)
        kernel, results = _aten._scaled_dot_product_flash_attention_for_cpu_backward, []
        for rows, keys in self._slices:
            spans = _heads_first(grad[rows], query[rows], key[keys], value[keys], output[rows], lse[rows])
            results.append(kernel(*spans, 0.0, self._is_causal, scale=scale))
        return _concat_tokens_first(results)


def _heads_first(*tensors: Tensor) -> list[Tensor]:
    """Reshapes each tensor from (tokens, heads, ...) to (1, heads, tokens, ...), as the CPU's kernel takes it."""
    return [tensor.transpose(0, 1)[None] for tensor in tensors]


def _concat_tokens_first(results: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    """Concatenates each of the CPU kernel's results over the spans, back in the shape (tokens, heads, ...)."""
    return [torch.cat([span[0].transpose(0, 1) for span in spans]) for spans in zip(*results, strict=True)]


class Layout:
    """Says which tokens of a micro-batch attend to which."""

    def __init__(self, segments: Sequence[int], continuations: Sequence[int], device: torch.device) -> None:
        """Takes each segment's length, and for each shared prompt the total tokens of the rows that continue it."""
        prompts = segments[: len(continuations)]
        self.within = Spans(segments, segments, True, device)
        self.to_prompts = Spans(continuations, prompts, False, device) if prompts else None
        self.prompts, self.continuations = slice(sum(prompts)), slice(sum(prompts), sum(prompts) + sum(continuations))


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, layout: Layout, scale: float | None) -> Tensor:
        """Attends within each segment and from rows to their shared prompt, and merges both by log-sum-exp."""
        output, lse = layout.within.attend(query, key, value, scale)
        if layout.to_prompts:
            rows, prompts = layout.continuations, layout.prompts
            prompt_output, prompt_lse = layout.to_prompts.attend(query[rows], key[prompts], value[prompts], scale)
            prompt_share = (prompt_lse - lse[rows]).sigmoid()[..., None]
            output[rows] = output[rows].to(lse.dtype).lerp(prompt_output.to(lse.dtype), prompt_share)
            lse[rows] = lse[rows].logaddexp(prompt_lse)
        ctx.save_for_backward(query, key, value, output, lse)
        ctx.layout, ctx.scale = layout, scale
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Returns the gradients of query, key and value, summed over both attention calls."""
        (query, key, value, output, lse), layout, grad = ctx.saved_tensors, ctx.layout, grad.contiguous()
        totals = layout.within.gradients(grad, query, key, value, output, lse, ctx.scale)
        if layout.to_prompts:
            rows, prompts = layout.continuations, layout.prompts
            tensors = grad[rows], query[rows], key[prompts], value[prompts], output[rows], lse[rows]
            parts = layout.to_prompts.gradients(*tensors, ctx.scale)
            for total, tokens, part in zip(totals, (rows, prompts, prompts), parts, strict=True):
                total[tokens] += part
        return *totals, None, None


class SharedAttention:
    """An attention function of transformers' interface.

    It holds the layout itself, because verl's fused kernels pass no further argument on to a model's layers. The layout
    stays until the next micro-batch, since gradient checkpointing runs the layers again in the backward pass.
    """

    layout: Layout

    def __call__(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, scaling: float | None = None, **__: Any
    ) -> tuple[Tensor, None]:
        device = query.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else query.dtype
        # The CPU's backward kernel is slower in 16 bits.
        in_kernel = torch.promote_types(dtype, torch.float32) if device == "cpu" else dtype
        tokens_first = [each.squeeze(0).transpose(0, 1).to(in_kernel).contiguous() for each in (query, key, value)]
        return _Attention.apply(*tokens_first, self.layout, scaling)[None].to(dtype), None

    @contextmanager
    def used_by(self, config: Any) -> Iterator[None]:
        """Makes this the attention function of the model that has this config, within the block."""
        AttentionInterface.register(_NAME, self)
        previous, config._attn_implementation = config._attn_implementation, _NAME
        try:
            yield
        finally:
            config._attn_implementation = previous
