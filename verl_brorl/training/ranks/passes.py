"""The old and the reference's log-probability passes, as each rank runs them, with verl's rollout correction.

All work on their tokens is done here, by the ranks side by side, a chunk at a time. The driver gets back only
`PassStats`, and pools them.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor
from verl.trainer.ppo.core_algos import agg_loss, kl_penalty
from verl.trainer.ppo.rollout_corr_helper import compute_rollout_correction_and_rejection_mask

from verl_brorl.rows import TrainRow
from verl_brorl.training import store
from verl_brorl.training.ranks import inputs
from verl_brorl.training.ranks.inputs import Work

# Batch normalisation is not among them, since it needs all chunks.
CHUNK_OPTIONS = ("rollout_is", "rollout_is_threshold", "rollout_rs", "rollout_rs_threshold")
NORM_FACTOR = "rollout_corr/rollout_is_batch_norm_factor"

_PREFIX = "rollout_corr/"
_TOKEN_MEANS = ("kl", "k3_kl", "chi2_token", "rollout_is_mean", "rollout_is_oob_ratio", "rollout_rs_masked_fraction")

ROWS_PER_CALL = 256  # a call's outputs stay on the GPU until it ends

Tokens = dict[str, list[Tensor]]  # for each field, a tensor a row


class ChunkMetrics(NamedTuple):
    values: dict[str, float]
    rows: int
    tokens: int


def compute_correction(
    old_log_probs: Tensor, rollout_log_probs: Tensor, mask: Tensor, options: Mapping[str, Any]
) -> tuple[Any, Tensor, ChunkMetrics]:
    """Runs verl's rollout correction on one chunk. Returns importance weights or None, accepted tokens, and metrics."""
    weights, accepted, metrics = compute_rollout_correction_and_rejection_mask(
        old_log_probs, rollout_log_probs, mask, **options
    )
    weights = None if weights is None else weights.batch["rollout_is_weights"].float()
    return weights, accepted.bool(), ChunkMetrics(metrics, len(mask), int(mask.sum()))


def pool_correction_metrics(chunks: Sequence[ChunkMetrics | None], config: Mapping[str, Any]) -> dict[str, float]:
    """Returns the rollout-correction metrics that verl would report for all chunks as one batch.

    There are none if any chunk could not be corrected.
    """
    if not chunks or None in chunks:
        return {}
    results, rows, tokens = zip(*filter(None, chunks), strict=True)
    by_sequence = config.get("rollout_is") == "sequence"
    pooled = _pool_chunks(results, np.array(rows), np.array(tokens), by_sequence)
    metrics = {_PREFIX + name: value for name, value in pooled.items()}
    if config.get("rollout_is_batch_normalize") and "rollout_is_mean" in pooled:
        mean = pooled["rollout_is_seq_mean" if by_sequence else "rollout_is_mean"]
        metrics[NORM_FACTOR] = mean if mean > 1e-8 else 1.0
    return metrics


def _is_token_mean(name: str, by_sequence: bool) -> bool:
    """Returns True if verl averages this rollout-correction metric over tokens, and False if over sequences."""
    if name.startswith("rollout_is_ratio_fraction"):
        return not by_sequence
    if name.startswith("rollout_rs_") and name not in _TOKEN_MEANS:
        # rollout_rs_{option}_{statistic}, where an option is token_k1, seq_mean_k2 or the like
        statistic = name.partition("_k")[2][2:]
        is_token_fraction = name.startswith("rollout_rs_token") and statistic.startswith("fraction")
        return statistic in ("mean", "std", "masked_fraction") or is_token_fraction
    return name in _TOKEN_MEANS or name == "rollout_is_std"


def _pool_chunks(
    results: Sequence[dict[str, float]], rows: np.ndarray, tokens: np.ndarray, by_sequence: bool
) -> dict[str, float]:
    """Combines the chunks' correction metrics into those of the whole batch, given each chunk's rows and tokens."""
    columns = {name.removeprefix(_PREFIX): np.array([result[name] for result in results]) for name in results[0]}
    pooled = {}
    for name, values in columns.items():
        counts = tokens if _is_token_mean(name, by_sequence) else rows
        if name.endswith(("_max", "_max_deviation")):
            pooled[name] = values.max()
        elif name.endswith("_min"):
            pooled[name] = values.min()
        elif name.endswith("_std"):
            means = columns[name.removesuffix("std") + "mean"]
            if name.startswith("rollout_rs_") and not name.endswith("_seq_std"):
                means = np.zeros_like(means)  # of a clamped statistic, whose mean verl does not report
            bessel = 1 if name.endswith("_seq_std") else 0
            between = counts * (means - np.average(means, weights=counts)) ** 2
            pooled[name] = math.sqrt(((counts - bessel) * values**2 + between).sum() / max(1, counts.sum() - bessel))
        else:
            pooled[name] = np.average(values, weights=counts)
    if "rollout_is_eff_sample_size" in pooled:
        mean, std = pooled["rollout_is_mean"], pooled["rollout_is_std"]
        pooled["rollout_is_eff_sample_size"] = mean**2 / max(mean**2 + std**2, 1e-30)
    return {name: float(value) for name, value in pooled.items()}


class Agreement:
    """verl's comparison of the actor's and the server's probabilities, from sums that ranks can add up."""

    def __init__(self) -> None:
        self._products = np.zeros((4, 4))  # sums of products of the columns in `add`
        self._largest = 0.0

    def add(self, actor_log_probs: Tensor, server_log_probs: Tensor, mask: Tensor) -> None:
        """Adds a chunk's actor and rollout-server token probabilities to the running sums."""
        actor, server = actor_log_probs.exp() * mask, server_log_probs.exp() * mask
        difference = (actor - server).abs()
        columns = torch.stack([mask, actor, server, difference]).flatten(1).double()
        self._products += (columns @ columns.T).numpy()
        self._largest = max(self._largest, difference.max().item())

    def merge(self, other: "Agreement") -> None:
        """Adds another rank's or pass's sums to these."""
        self._products += other._products
        self._largest = max(self._largest, other._largest)

    def metrics(self) -> dict[str, float]:
        """Returns the difference and correlation between the actor's and server's probabilities, as verl names them."""
        products = torch.from_numpy(self._products)
        count, sums = products[0, 0], products[0]
        if not count:
            return {}
        covariance = (products - sums.outer(sums) / count) / (count - 1)
        correlation = covariance[1, 2] / (covariance[1, 1] * covariance[2, 2]).sqrt()
        return {
            "training/rollout_probs_diff_valid": 1,
            "training/rollout_probs_diff_max": self._largest,
            "training/rollout_probs_diff_mean": (sums[3] / count).item(),
            "training/rollout_probs_diff_std": covariance[3, 3].clamp(min=0).sqrt().item(),
            "training/rollout_actor_probs_pearson_corr": correlation.item(),
        }


@dataclass
class PassStats:
    """What a log-probability pass reports to the driver, in a form that can be summed over ranks."""

    entropy: float = 0.0  # aggregated as the loss is
    token_entropy: np.ndarray = field(default_factory=lambda: np.zeros(2))  # weighted sum, and weighted tokens
    agreement: Agreement = field(default_factory=Agreement)
    corrections: list[ChunkMetrics | None] = field(default_factory=list)  # None without the server's log-probabilities
    accepted_tokens: dict[str, int] = field(default_factory=dict)  # by key, under rejection sampling
    divergences: dict[str, float] = field(default_factory=dict)  # by key, summed over tokens

    def add(self, other: "PassStats") -> None:
        """Merges another rank's or pass's statistics into these."""
        self.entropy += other.entropy
        self.token_entropy = self.token_entropy + other.token_entropy
        self.agreement.merge(other.agreement)
        self.corrections += other.corrections
        self.accepted_tokens |= other.accepted_tokens
        self.divergences |= other.divergences


@dataclass(kw_only=True)
class Pass(Work):
    """A forward pass over some rows, which stores their log-probabilities in TransferQueue."""

    micro_batch_size: int | None  # None under dynamic batching
    group: int  # every call has a multiple of this many micro-batches

    def run(self, model: Callable[[TensorDict], TensorDict | None]) -> PassStats:
        """Runs the model over the rows in several calls, stores its outputs, and returns the pass's statistics.

        Of the processes that share these rows, only one gets the model's output, and stores it.
        """
        stats, done = PassStats(), 0
        for size in _call_sizes(len(self.rows), self.micro_batch_size, self.group):
            # verl's own stages may leave too few rows for the last group. Some of the call before it then run again.
            end = min(done + size, len(self.rows))
            rows, options = self.rows[max(0, end - size) : end], dict(self.extra_info, compute_loss=False)
            if self.micro_batch_size:  # lost or dropped rows may leave a last call that the size does not divide
                options["micro_batch_size_per_gpu"] = min(self.micro_batch_size, len(rows) // self.group)
            data = inputs.build_model_batch(rows, options, *self._extra_fields())
            tokens = {name: store.unpack(data.pop(name)) for name in self._extra_fields() if name in data}
            tokens["mask"] = store.unpack(data["response_mask"])
            if (output := model(data)) is not None:
                unseen = slice(done - end, None)
                tokens |= _per_row_outputs(output, rows)
                self._store_results(rows[unseen], {name: values[unseen] for name, values in tokens.items()}, stats)
            done = end
        return stats

    def _extra_fields(self) -> list[str]:
        """Returns the names of the stored fields that this pass reads beside the model's inputs."""
        raise NotImplementedError

    def _store_results(self, rows: Sequence[TrainRow], tokens: Tokens, stats: PassStats) -> None:
        """Writes the rows' outputs to TransferQueue, and adds their statistics to `stats`."""
        raise NotImplementedError


def _call_sizes(rows: int, micro_batch_size: int | None, group: int) -> Iterator[int]:
    """Yields the number of rows for each call of the model.

    The sizes are multiples of `group`, and nearly equal, because a pipeline needs several micro-batches in every call.
    """
    unit = (micro_batch_size or 1) * group
    units, remainder = divmod(rows, unit)
    if units:
        calls = min(units, math.ceil(rows / ROWS_PER_CALL))
        yield from (len(part) * unit for part in np.array_split(np.arange(units), calls))
    groups, odd_rows = divmod(remainder, group)
    if groups:
        yield groups * group
    if odd_rows:
        yield group


def _per_row_outputs(output: TensorDict, rows: Sequence[TrainRow]) -> Tokens:
    """Splits the model's output by row, with log-probabilities and entropy cut to the response's tokens."""
    tokens = {name: list(output[name].unbind()) for name in output.keys() & {"routed_experts"}}
    for name in output.keys() & {"log_probs", "entropy"}:
        # A model's output at one position is about the next token.
        sequences = zip(store.unpack(output[name]), rows, strict=True)
        tokens[name] = [values[-row.response_len - 1 : -1] for values, row in sequences]
    return tokens


def _padded_chunks(rows: Sequence[TrainRow], tokens: Tokens) -> Iterator[tuple[list[TrainRow], dict[str, Tensor]]]:
    """Yields chunks of rows with their fields padded. It skips experts and padding, which have no policy tokens."""
    indices = {row.key: index for index, row in enumerate(rows)}
    for chunk in store.chunk_by_length([row for row in rows if row.policy_tokens]):
        padded = {name: store.pad([values[indices[row.key]] for row in chunk]) for name, values in tokens.items()}
        yield chunk, padded | {"mask": padded["mask"].float()}  # which spares a conversion in every product


@dataclass(kw_only=True)
class OldPass(Pass):
    """The actor's pass for the old log-probabilities, with entropy and the rollout correction."""

    entropy_aggregation: dict[str, Any]  # arguments of verl's agg_loss
    correction: dict[str, Any] | None  # verl's options, or None if this pass is not to correct rollouts

    def _extra_fields(self) -> list[str]:
        """Returns the stored field that this pass also reads: the rollout server's log-probabilities."""
        return ["rollout_log_probs"]

    def _store_results(self, rows: Sequence[TrainRow], tokens: Tokens, stats: PassStats) -> None:
        """Stores old log-probabilities, importance weights and accepted tokens, and adds their sums to `stats`."""
        stored = {"old_log_probs": tokens["log_probs"]}
        if "routed_experts" in tokens:  # recorded, for the update to replay
            stored["routed_experts"] = tokens.pop("routed_experts")
        corrected = self._zero_corrections(rows)
        for chunk, data in _padded_chunks(rows, tokens):
            weights = torch.tensor([[row.group_weight * row.sampling_weight] for row in chunk])
            stats.entropy += agg_loss(data["entropy"] * weights, data["mask"], **self.entropy_aggregation).item()
            counted = data["mask"] * weights
            stats.token_entropy += [(data["entropy"] * counted).sum().item(), counted.sum().item()]
            if "rollout_log_probs" not in data:
                if corrected:  # its zeros would silently leave no gradient
                    raise RuntimeError("algorithm.rollout_correction needs rollout_log_probs, which some rows lack.")
                stats.corrections.append(None)
                continue
            arguments = data["log_probs"], data["rollout_log_probs"], data["mask"]
            stats.agreement.add(*arguments)
            if self.correction is not None:
                importance, accepted, metrics = compute_correction(*arguments, self.correction)
                stats.corrections.append(metrics)
                for name, padded in ("rollout_is_weights", importance), (inputs.ACCEPTED, accepted):
                    if name in corrected:
                        corrected[name] |= zip((row.key for row in chunk), store.unpad(padded, chunk), strict=True)
        for key, accepted in corrected.get(inputs.ACCEPTED, {}).items():
            stats.accepted_tokens[key] = int(accepted.sum())
        store.write(rows, **stored, **{name: list(by_key.values()) for name, by_key in corrected.items()})

    def _zero_corrections(self, rows: Sequence[TrainRow]) -> dict[str, dict[str, Tensor]]:
        """Returns zeros, by field and row key, for the rollout correction's fields. Experts and padding keep them."""
        options, dtypes = self.correction or {}, {}
        if options.get("rollout_is") and options["rollout_is_threshold"] is not None:
            dtypes["rollout_is_weights"] = torch.float32
        if options.get("rollout_rs"):
            dtypes[inputs.ACCEPTED] = torch.bool
        longest = max(row.response_len for row in rows)
        zeros = {name: torch.zeros(longest, dtype=dtype) for name, dtype in dtypes.items()}
        return {name: {row.key: values[: row.response_len] for row in rows} for name, values in zeros.items()}


@dataclass(kw_only=True)
class ReferencePass(Pass):
    """The reference model's pass."""

    kl_penalty: str | None  # the kind of divergence to measure, if rewards are penalised by it
    old_field: str  # the field that holds the old log-probabilities

    def _extra_fields(self) -> list[str]:
        """Returns the stored field that this pass also reads: the old log-probabilities, under a KL reward penalty."""
        return [self.old_field] if self.kl_penalty else []

    def _store_results(self, rows: Sequence[TrainRow], tokens: Tokens, stats: PassStats) -> None:
        """Stores the reference's log-probabilities, and adds each row's KL to `stats` if rewards get a KL penalty."""
        store.write(rows, ref_log_prob=tokens["log_probs"])
        if not self.kl_penalty:
            return
        for chunk, data in _padded_chunks(rows, tokens):
            sums = (kl_penalty(data[self.old_field], data["log_probs"], self.kl_penalty) * data["mask"]).sum(-1)
            stats.divergences |= zip((row.key for row in chunk), sums.tolist(), strict=True)
