"""The old and reference log-probability passes, in time linear in the rows and in bounded driver memory."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from omegaconf import DictConfig
from torch import Tensor
from verl.trainer.ppo.core_algos import agg_loss

from verl_brorl.training import store
from verl_brorl.training.store import TrainRow

# verl's micro-batching is quadratic in the rows of one call.
ROWS_PER_RANK_AND_CALL = 256
MODEL_INPUTS = (
    *("input_ids", "position_ids", "loss_mask", "response_mask", "prompts", "responses"),
    *("multi_modal_inputs", "routed_experts"),
)


def run_model(
    call: Callable[[Any], Any],
    rows: Sequence[TrainRow],
    ranks: int,
    micro_batch_size: int | None,
    group: int = 1,
    **options: Any,
) -> None:
    """Has the workers leave `log_probs` in TransferQueue. `micro_batch_size` is None under dynamic batching.

    In every call, each rank's rows make a multiple of `group` micro-batches.
    """
    by_length = sorted(rows, key=lambda row: row.seq_len)
    end = 0
    for per_rank in _call_sizes(len(rows) // ranks, micro_batch_size, group):
        # verl's own stages may leave too few rows for the last group. Some of the call before it then run again.
        end = min(end + per_rank * ranks, len(rows))
        chunk = by_length[max(0, end - per_rank * ranks) : end]
        if micro_batch_size:  # lost or dropped rows may leave a last call that the configured size does not divide
            options["micro_batch_size_per_gpu"] = math.gcd(micro_batch_size, per_rank // group)
        dealt = [row for rank in range(ranks) for row in chunk[rank::ranks]]
        call(store.meta(dealt, MODEL_INPUTS, compute_loss=False, **options))


def _call_sizes(per_rank: int, micro_batch_size: int | None, group: int) -> Iterator[int]:
    """Multiples of `group`, and nearly equal, because a pipeline needs several micro-batches in every call."""
    unit = (micro_batch_size or 1) * group
    units, remainder = divmod(per_rank, unit)
    if units:
        calls = min(units, math.ceil(per_rank / ROWS_PER_RANK_AND_CALL))
        yield from (len(part) * unit for part in np.array_split(np.arange(units), calls))
    groups, odd_rows = divmod(remainder, group)
    if groups:
        yield groups * group
    if odd_rows:
        yield group


def _responses(sequences: list[Tensor], rows: Sequence[TrainRow]) -> list[Tensor]:
    """A model's output at one position is about the next token."""
    return [values[-row.response_len - 1 : -1] for values, row in zip(sequences, rows, strict=True)]


def keep_reference_log_probs(rows: Sequence[TrainRow]) -> None:
    for chunk in store.chunks(rows):
        store.write(chunk, ref_log_prob=_responses(store.read(chunk, "log_probs")["log_probs"], chunk))


def keep_old_log_probs(rows: Sequence[TrainRow], sampled: Sequence[TrainRow], actor: DictConfig) -> dict[str, float]:
    """Stores `old_log_probs`, and returns verl's metrics of this stage. Entropy is estimated for all sampled rows."""
    if not rows:
        return {}
    own = [row for row in sampled if row.policy_tokens]
    denominators = {
        "batch_num_tokens": sum(row.group_weight * row.policy_tokens for row in own) or 1,
        "global_batch_size": sum(row.group_weight for row in own) or 1,
        "loss_scale_factor": actor.loss_scale_factor or max(row.response_len for row in sampled),
    }
    entropy, agreement = 0.0, _Agreement()
    for chunk in store.chunks(rows):
        data = store.read(chunk, "log_probs", "entropy", "response_mask", "rollout_log_probs")
        old_log_probs = _responses(data["log_probs"], chunk)
        store.write(chunk, old_log_probs=old_log_probs)
        weights = torch.tensor([[row.group_weight * row.sampling_weight] for row in chunk])
        entropies = store.pad(_responses(data["entropy"], chunk)) * weights
        entropy += agg_loss(entropies, store.pad(data["response_mask"]), actor.loss_agg_mode, **denominators).item()
        if "rollout_log_probs" in data:
            agreement.add(
                torch.cat(old_log_probs), torch.cat(data["rollout_log_probs"]), torch.cat(data["response_mask"])
            )
    return {"actor/entropy": entropy} | agreement.metrics()


class _Agreement:
    """verl's comparison of the actor's and the server's probabilities, from running sums."""

    def __init__(self) -> None:
        self._products = torch.zeros(4, 4, dtype=torch.float64)  # sums of products of the columns in `add`
        self._largest = 0.0

    def add(self, actor_log_probs: Tensor, server_log_probs: Tensor, mask: Tensor) -> None:
        actor, server = actor_log_probs.exp() * mask, server_log_probs.exp() * mask
        columns = torch.stack([mask, actor, server, (actor - server).abs()]).double()
        self._products += columns @ columns.T
        self._largest = max(self._largest, columns[3].max().item())

    def metrics(self) -> dict[str, float]:
        count, sums = self._products[0, 0], self._products[0]
        if not count:
            return {}
        covariance = (self._products - sums.outer(sums) / count) / (count - 1)
        correlation = covariance[1, 2] / (covariance[1, 1] * covariance[2, 2]).sqrt()
        return {
            "training/rollout_probs_diff_valid": 1,
            "training/rollout_probs_diff_max": self._largest,
            "training/rollout_probs_diff_mean": (sums[3] / count).item(),
            "training/rollout_probs_diff_std": covariance[3, 3].clamp(min=0).sqrt().item(),
            "training/rollout_actor_probs_pearson_corr": correlation.item(),
        }
