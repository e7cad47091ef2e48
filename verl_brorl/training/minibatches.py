"""Which rows are trained on, in which mini-batch, and on which rank.

Except under `whole_groups`, a step takes as many optimiser steps as its full batch would, however many rows are lost
or dropped.
"""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import TypeVar

import numpy as np
import torch
from verl.utils.seqlen_balancing import calculate_workload, get_seqlen_balanced_partitions

from verl_brorl import core
from verl_brorl.training.store import TrainRow

Item = TypeVar("Item")


def round_up(count: float, multiple: int) -> int:
    return math.ceil(count / multiple) * multiple


def by_group(rows: Sequence[TrainRow]) -> list[TrainRow]:
    first_seen = {uid: index for index, uid in enumerate(dict.fromkeys(row.uid for row in rows))}
    return sorted(rows, key=lambda row: (first_seen[row.uid], row.position))


def prompts_per_mini_batch(prompts: int, size: int, rows: Sequence[TrainRow]) -> list[int]:
    """As in verl, the last may be smaller, and agent loops with several outputs make for more mini-batches."""
    if (rollouts := sum(row.is_final for row in rows)) < len(rows):
        return [1] * math.ceil(prompts * len(rows) / (size * rollouts))
    return [min(size, prompts - first) for first in range(0, prompts, size)]


def cut(rows: Sequence[Item], proportions: Sequence[int]) -> list[list[Item]]:
    """Consecutive rows, as in verl. Missing rows shorten all mini-batches alike, not the last alone."""
    edges = [edge * len(rows) // sum(proportions) for edge in accumulate(proportions, initial=0)]
    return [list(rows[start:end]) for start, end in pairwise(edges) if start < end]


def subsample(
    rows: Sequence[TrainRow],
    advantages: Sequence[float],
    fraction: float,
    mini_batches: int,
    multiple: int,
    rng: np.random.Generator,
) -> list[list[TrainRow]]:
    """Draws rows by the size of their advantage, sets their weights, and deals them out at random.

    The draw is rounded up to fill the mini-batches, since padding would cost nearly as much. Experts always stay.
    """
    experts, rollouts = [row for row in rows if row.is_expert], [row for row in rows if not row.is_expert]
    count = round_up(max(fraction * len(rows), len(experts) + 1), mini_batches * multiple) - len(experts)
    sizes = np.abs(advantages) * [row.share_weight for row in rows]
    probabilities = core.inclusion_probabilities(sizes[[not row.is_expert for row in rows]], count)
    kept = experts
    for row in rollouts:
        row.sampling_weight = 0.0
    for index in core.systematic_sample(probabilities, rng):
        rollouts[index].sampling_weight = 1 / float(probabilities[index])
        kept.append(rollouts[index])
    kept = [kept[index] for index in rng.permutation(len(kept))]
    return [kept[first::mini_batches] for first in range(min(mini_batches, len(kept)))]


def assign_denominators(parts: list[list[TrainRow]], sampled: Sequence[TrainRow], evenly: bool) -> None:
    """The tokens that a token-mean divides by, counting the rows that were dropped and each row's share.

    `evenly` is for mini-batches drawn at random, each of which stands for an equal part of the whole batch.
    """
    even_share = _weighted_tokens(sampled) / len(parts)
    for part in parts:
        denominator = even_share if evenly else _weighted_tokens(part)
        for row in part:
            row.token_denominator = denominator


def _weighted_tokens(rows: Sequence[TrainRow]) -> float:
    return sum(row.share_weight * row.loss_tokens for row in rows)


def rank_partitions(parts: list[list[TrainRow]], ranks: int) -> list[list[int]]:
    """For each rank, its indices into the joined parts: an equal and balanced piece of each, in their order."""
    partitions: list[list[int]] = [[] for _ in range(ranks)]
    offset = 0
    for part in parts:
        # As a list: verl's partitioner is pure Python, and 12 times slower on a tensor.
        workloads = calculate_workload(torch.tensor([row.seq_len for row in part])).tolist()
        for partition, piece in zip(partitions, get_seqlen_balanced_partitions(workloads, ranks, True), strict=True):
            partition += [offset + index for index in piece]
        offset += len(part)
    return partitions
