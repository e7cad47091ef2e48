"""verl's rollout correction, a chunk at a time, and its metrics pooled over the chunks."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from verl.trainer.ppo.rollout_corr_helper import compute_rollout_correction_and_rejection_mask

# Batch normalisation is not among them, since it needs all chunks.
CHUNK_OPTIONS = ("rollout_is", "rollout_is_threshold", "rollout_rs", "rollout_rs_threshold")
NORM_FACTOR = "rollout_corr/rollout_is_batch_norm_factor"

_PREFIX = "rollout_corr/"
_TOKEN_MEANS = ("kl", "k3_kl", "chi2_token", "rollout_is_mean", "rollout_is_oob_ratio", "rollout_rs_masked_fraction")


class ChunkMetrics(NamedTuple):
    values: dict[str, float]
    rows: int
    tokens: int


def correct(
    old_log_probs: Tensor, rollout_log_probs: Tensor, mask: Tensor, options: Mapping[str, Any]
) -> tuple[Any, Tensor, ChunkMetrics]:
    """The importance weights, or None, and the tokens that are not rejected."""
    weights, accepted, metrics = compute_rollout_correction_and_rejection_mask(
        old_log_probs, rollout_log_probs, mask, **options
    )
    weights = None if weights is None else weights.batch["rollout_is_weights"].float()
    return weights, accepted.bool(), ChunkMetrics(metrics, len(mask), int(mask.sum()))


def pooled_metrics(chunks: Sequence[ChunkMetrics | None], config: Mapping[str, Any]) -> dict[str, float]:
    """What verl would report for all chunks as one batch, which is nothing if it could not correct one."""
    if not chunks or None in chunks:
        return {}
    results, rows, tokens = zip(*filter(None, chunks), strict=True)
    by_sequence = config.get("rollout_is") == "sequence"
    pooled = _pool(results, np.array(rows), np.array(tokens), by_sequence)
    metrics = {_PREFIX + name: value for name, value in pooled.items()}
    if config.get("rollout_is_batch_normalize") and "rollout_is_mean" in pooled:
        mean = pooled["rollout_is_seq_mean" if by_sequence else "rollout_is_mean"]
        metrics[NORM_FACTOR] = mean if mean > 1e-8 else 1.0
    return metrics


def _is_over_tokens(name: str, by_sequence: bool) -> bool:
    if name.startswith("rollout_is_ratio_fraction"):
        return not by_sequence
    if name.startswith("rollout_rs_") and name not in _TOKEN_MEANS:
        # rollout_rs_{option}_{statistic}, where an option is token_k1, seq_mean_k2 or the like
        statistic = name.partition("_k")[2][2:]
        of_token_option = name.startswith("rollout_rs_token") and statistic.startswith("fraction")
        return statistic in ("mean", "std", "masked_fraction") or of_token_option
    return name in _TOKEN_MEANS or name == "rollout_is_std"


def _pool(
    results: Sequence[dict[str, float]], rows: np.ndarray, tokens: np.ndarray, by_sequence: bool
) -> dict[str, float]:
    columns = {name.removeprefix(_PREFIX): np.array([result[name] for result in results]) for name in results[0]}
    pooled = {}
    for name, values in columns.items():
        counts = tokens if _is_over_tokens(name, by_sequence) else rows
        if name.endswith(("_max", "_max_deviation")):
            pooled[name] = values.max()
        elif name.endswith("_min"):
            pooled[name] = values.min()
        elif name.endswith("_std"):
            means = columns[name.removesuffix("std") + "mean"]
            if name.startswith("rollout_rs_") and not name.endswith("_seq_std"):
                means = np.zeros_like(means)  # of a clamped statistic, whose mean verl does not report
            bessel = int(name.endswith("_seq_std"))
            between = counts * (means - np.average(means, weights=counts)) ** 2
            pooled[name] = math.sqrt(((counts - bessel) * values**2 + between).sum() / max(1, counts.sum() - bessel))
        else:
            pooled[name] = np.average(values, weights=counts)
    if "rollout_is_eff_sample_size" in pooled:
        mean, std = pooled["rollout_is_mean"], pooled["rollout_is_std"]
        pooled["rollout_is_eff_sample_size"] = mean**2 / max(mean**2 + std**2, 1e-30)
    return {name: float(value) for name, value in pooled.items()}
