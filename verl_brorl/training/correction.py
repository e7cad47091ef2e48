"""verl's rollout correction and KL penalty, a chunk at a time, with their metrics pooled over the chunks."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from verl.trainer.ppo.core_algos import kl_penalty
from verl.trainer.ppo.rollout_corr_helper import compute_rollout_correction_and_rejection_mask

from verl_brorl.training import store
from verl_brorl.training.store import TrainRow

_PREFIX = "rollout_corr/"
_TOKEN_MEANS = ("kl", "k3_kl", "chi2_token", "rollout_is_mean", "rollout_is_oob_ratio", "rollout_rs_masked_fraction")


def penalise_kl(rows: Sequence[TrainRow], controller: Any, kind: str) -> dict[str, float]:
    """Takes `algorithm.use_kl_in_reward`'s penalty off each rollout's reward."""
    rollouts, beta, total = [row for row in rows if row.is_rollout], controller.value, 0.0
    for chunk in store.chunks(rollouts):
        data = store.read(chunk, "old_log_probs", "ref_log_prob", "response_mask")
        divergence = kl_penalty(store.pad(data["old_log_probs"]), store.pad(data["ref_log_prob"]), kind)
        for row, row_sum in zip(chunk, (divergence * store.pad(data["response_mask"])).sum(-1).tolist(), strict=True):
            row.reward = row.score - beta * row_sum
            total += row_sum / max(1, row.policy_tokens)
    controller.update(current_kl=total / len(rollouts), n_steps=len(rollouts))
    return {"actor/reward_kl_penalty": total / len(rollouts), "actor/reward_kl_penalty_coeff": beta}


def correct_rollouts(rows: Sequence[TrainRow], config: Mapping[str, Any]) -> dict[str, float]:
    """Stores importance weights and rejects tokens, as configured. Neither touches experts or padding."""
    options = {
        name: config.get(name) for name in ("rollout_is", "rollout_is_threshold", "rollout_rs", "rollout_rs_threshold")
    }
    own = [row for row in rows if row.policy_tokens]
    others = [row for row in rows if not row.policy_tokens]
    results, row_counts, token_counts, weighted = [], [], [], False
    for chunk in store.chunks(own):
        data = store.read(chunk, "old_log_probs", "rollout_log_probs", "response_mask")
        if "rollout_log_probs" not in data:
            return {}
        weights, mask, metrics = compute_rollout_correction_and_rejection_mask(
            *(store.pad(data[name]) for name in ("old_log_probs", "rollout_log_probs", "response_mask")), **options
        )
        results.append(metrics)
        row_counts.append(len(chunk))
        token_counts.append(sum(row.policy_tokens for row in chunk))
        if weighted := weights is not None:
            store.write(chunk, rollout_is_weights=store.unpad(weights.batch["rollout_is_weights"].float(), chunk))
        if options["rollout_rs"]:
            store.write(chunk, response_mask=store.unpad(mask, chunk))
            for row, left in zip(chunk, mask.sum(-1).tolist(), strict=True):
                row.policy_tokens = left
    if not results:
        return {}
    by_sequence = options["rollout_is"] == "sequence"
    pooled = _pool(results, np.array(row_counts), np.array(token_counts), by_sequence)
    if weighted:
        for chunk in store.chunks(others):
            store.write(chunk, rollout_is_weights=[torch.zeros(row.response_len) for row in chunk])
        if config.get("rollout_is_batch_normalize"):
            mean = pooled["rollout_is_seq_mean" if by_sequence else "rollout_is_mean"]
            pooled["rollout_is_batch_norm_factor"] = _divide_weights(own, mean if mean > 1e-8 else 1.0)
    return {_PREFIX + name: value for name, value in pooled.items()}


def _divide_weights(rows: Sequence[TrainRow], factor: float) -> float:
    for chunk in store.chunks(rows):
        weights = store.read(chunk, "rollout_is_weights")["rollout_is_weights"]
        store.write(chunk, rollout_is_weights=[row_weights / factor for row_weights in weights])
    return factor


def _is_over_tokens(name: str, by_sequence: bool) -> bool:
    if name.startswith("rollout_is_ratio_fraction"):
        return not by_sequence
    if name.startswith("rollout_rs_") and name not in _TOKEN_MEANS:
        # rollout_rs_{option}_{statistic}, where an option is token_k1, seq_mean_k2 or the like
        statistic = name.partition("_k")[2][2:]
        of_token_option = name.startswith("rollout_rs_token") and statistic.startswith("fraction")
        return statistic in ("mean", "std", "masked_fraction") or of_token_option
    return name in _TOKEN_MEANS or name == "rollout_is_std"


def _pool(results: list[dict[str, float]], rows: np.ndarray, tokens: np.ndarray, by_sequence: bool) -> dict[str, float]:
    """What verl would report for all chunks as one batch."""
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
