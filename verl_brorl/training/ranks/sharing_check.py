"""Compares a micro-batch whose prompts are shared with the same rows computed the plain way, on the user's hardware."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from tensordict import TensorDict
from torch import Tensor
from torch.distributed.tensor import DTensor
from verl.utils.device import get_device_name
from verl.workers.utils.padding import no_padding_2_padding

from verl_brorl.errors import UsageError

logger = logging.getLogger(__name__)

# The most that rounding explains: in the mean log-probability of a response's token, and as a share of the gradient.
# benchmarks/README.md has the measured differences.
_LIMITS_FLOAT32, _LIMITS_16_BITS = (1e-3, 1e-2), (0.15, 0.3)
_GRADIENT_SAMPLE = 1 << 20  # numbers on each rank


class Probe(NamedTuple):
    log_probs: Tensor  # of the responses' tokens
    gradient: Tensor  # a sample of this rank's part of the gradient of their mean. Empty after a forward pass alone
    is_float32: bool


def run_probe(engine: Any, batches: Sequence[TensorDict], calls: int, forward_only: bool) -> Probe:
    """Runs the model on the micro-batches, and returns their log-probabilities and a sample of the gradient.

    It leaves no gradient behind. All ranks must make as many `calls`.
    """
    tokens = sum(batch["responses"].values().numel() for batch in batches)
    log_probs, precisions = [], set()

    def mean_log_prob(model_output: dict[str, Tensor], data: TensorDict, **_: Any) -> tuple[Tensor, dict]:
        padded, lengths = no_padding_2_padding(model_output["log_probs"], data), data["responses"].offsets().diff()
        values = padded[torch.arange(padded.shape[1], device=padded.device) < lengths[:, None]].float()
        log_probs.append(values.detach().cpu())
        precisions.add(torch.is_autocast_enabled(values.device.type))
        return values.sum() / tokens, {}

    with torch.set_grad_enabled(not forward_only):
        for call in range(calls):
            loss, _ = engine.forward_step(batches[call % len(batches)], mean_log_prob, forward_only)
            if not forward_only:
                (loss if call < len(batches) else 0 * loss).backward()
    gradient = torch.zeros(0) if forward_only else _sample_and_clear_gradient(engine)
    return Probe(torch.cat(log_probs[: len(batches)]), gradient, is_float32=precisions == {False})


def _sample_and_clear_gradient(engine: Any) -> Tensor:
    """Returns an evenly spaced sample of this rank's gradient, and zeroes the gradient."""
    shards = [weight.grad for weight in engine.module.parameters() if weight.grad is not None]
    shards = [(shard.to_local() if isinstance(shard, DTensor) else shard).flatten() for shard in shards]
    stride = sum(map(len, shards)) // _GRADIENT_SAMPLE | 1  # odd, so that it meets every column of a matrix
    sample = torch.cat([torch.zeros(0), *(shard[::stride].float().cpu() for shard in shards)])
    engine.optimizer_zero_grad()
    return sample


def require_equal(shared: Probe, plain: Probe) -> None:
    """Raises on all ranks if, on any, the shared and the plain results differ by more than rounding."""
    log_prob_error = (shared.log_probs - plain.log_probs).abs().mean().nan_to_num(torch.inf).to(get_device_name())
    squares = torch.stack([shared.gradient - plain.gradient, plain.gradient]).square().sum(1).to(get_device_name())
    dist.all_reduce(log_prob_error, dist.ReduceOp.MAX)
    dist.all_reduce(squares)
    errors = log_prob_error.item(), (squares[0] / squares[1].clamp(min=1e-30)).sqrt().item()
    limits = _LIMITS_FLOAT32 if plain.is_float32 else _LIMITS_16_BITS
    differences = f"log-probabilities differ by {errors[0]:.1e} on average (at most {limits[0]:g} is rounding)"
    if len(plain.gradient):
        differences += f", and the gradient by {errors[1]:.1e} of its size (at most {limits[1]:g})"
    if not all(error <= limit for error, limit in zip(errors, limits, strict=True)):
        raise UsageError(
            "brorl.share_prompts does not give this model's own results here. On its first micro-batch, "
            f"{differences}. No update has used it. Set brorl.share_prompts=false."
        )
    if dist.get_rank() == 0:
        logger.warning("brorl.share_prompts has passed its check: %s.", differences)
