"""Which rows are trained on, at what weight, and in which mini-batch.

Unless mini-batches hold whole groups, a step takes as many optimiser steps as its full batch would, however many rows
are lost or dropped.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import accumulate, groupby, pairwise
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from verl_brorl import core
from verl_brorl.config.settings import Settings
from verl_brorl.methods.estimators import group_numbers
from verl_brorl.rows import TrainRow

Item = TypeVar("Item")


def weigh_and_split(
    rows: Sequence[TrainRow],
    settings: Settings,
    n: int,
    proportions: Sequence[int],
    multiple: int,
    shuffles: bool,
    advantages: Callable[[], Sequence[float]],
    rng: np.random.Generator,
) -> list[list[TrainRow]]:
    """Sets each row's weights and denominator, and returns one mini-batch for each of the `proportions`.

    `rows` come group by group. Where rows are subsampled, each mini-batch is filled to a `multiple`.
    """
    if (share := settings.expert.share) is not None:
        for row, weight in zip(rows, share_weights(rows, share), strict=True):
            row.share_weight = weight
    if settings.adapts:
        return split_whole_groups(rows, n, proportions, settings.grow.train_rows, rng)
    parts, fraction = split(rows, proportions), settings.train_fraction
    if fraction < 1:
        parts = subsample(rows, advantages(), fraction, len(parts), multiple, rng)
    assign_denominators(parts, rows, evenly=fraction < 1 or shuffles)
    return parts


def round_up(count: float, multiple: int) -> int:
    return math.ceil(count / multiple) * multiple


def sort_by_group(rows: Sequence[TrainRow]) -> list[TrainRow]:
    """Returns the rows sorted by group, in the order of first appearance, and by position within each."""
    first_seen = {uid: index for index, uid in enumerate(dict.fromkeys(row.uid for row in rows))}
    return sorted(rows, key=lambda row: (first_seen[row.uid], row.position))


def drop_untrainable_groups(rows: Sequence[TrainRow], filters: bool) -> list[TrainRow]:
    """Returns the rows without those groups of a prefixed prompt that lack a baseline or fail the filter.

    A prompt with a prefix has two groups, and was kept if either passed.
    """
    prefixed = {row.uid for row in rows if row.prefix_len}
    values = defaultdict(list)
    for row in rows:
        if row.uid in prefixed:
            values[row.advantage_group_id].append(row.filter_value)
    dropped = {name for name, each in values.items() if len(set(each) if filters else each) < 2}
    return [row for row in rows if row.advantage_group_id not in dropped] if dropped else list(rows)


def prompts_per_mini_batch(prompts: int, size: int, rows: Sequence[TrainRow]) -> list[int]:
    """Returns the relative size of each mini-batch, which is its number of prompts.

    As in verl, the last may be smaller, and agent loops with several outputs make for more mini-batches.
    """
    if (rollouts := sum(row.is_final for row in rows)) < len(rows):
        return [1] * math.ceil(prompts * len(rows) / (size * rollouts))
    return [min(size, prompts - first) for first in range(0, prompts, size)]


def split(rows: Sequence[Item], proportions: Sequence[int]) -> list[list[Item]]:
    """Cuts the rows into consecutive parts of these proportions, as verl does, and leaves out empty parts.

    Missing rows shorten all mini-batches alike, not the last alone.
    """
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
    """Draws a `fraction` of the rows by the size of their advantage, weights them, and returns random mini-batches.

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
    """Sets on each row the number of tokens that its mini-batch's token-mean divides by.

    That counts the rows that were dropped, and each row's share. `evenly` is for mini-batches drawn at random, each of
    which stands for an equal part of the whole batch.
    """
    even_share = _weighted_tokens(sampled) / len(parts)
    for part in parts:
        denominator = even_share if evenly else _weighted_tokens(part)
        for row in part:
            row.token_denominator = denominator


def _weighted_tokens(rows: Sequence[TrainRow]) -> float:
    """Returns the rows' total of loss tokens, each row's multiplied by its share weight."""
    return sum(row.share_weight * row.loss_tokens for row in rows)


def share_weights(rows: Sequence[TrainRow], share: float) -> list[float]:
    """Returns each row's weight, such that a group's experts have `share` of its total."""
    finals = [row for row in rows if row.is_final]
    weights = core.expert_share_weights(
        torch.tensor([row.is_expert for row in finals]), advantage_group_indices(finals), share
    )
    return broadcast_to_outputs(weights, finals, rows)


def advantage_group_indices(rows: Sequence[TrainRow]) -> Tensor:
    """Returns, for each row, the index from 0 of the group whose baseline it shares."""
    return group_numbers([row.advantage_group_id for row in rows])


def broadcast_to_outputs(values: Tensor, finals: Sequence[TrainRow], rows: Sequence[TrainRow]) -> list[float]:
    """Returns a value for each of `rows`, copied from the final row of its rollout. `values` follow `finals`."""
    by_rollout = {row.rollout: value for row, value in zip(finals, values.tolist(), strict=True)}
    return [by_rollout[row.rollout] for row in rows]


def split_whole_groups(
    rows: Sequence[TrainRow], n: int, proportions: Sequence[int], train_rows: int | None, rng: np.random.Generator
) -> list[list[TrainRow]]:
    """Weights and selects each group's rows, and returns mini-batches that never divide a group.

    This is for groups whose size or trained rows follow from their rewards. A mini-batch divides by its own weighted
    tokens. A rescued row that was parted from its group's many wrong ones would cancel its own small weight there, and
    keep its large advantage.
    """
    groups = [
        _weigh_and_select_rows(list(group), n, train_rows, rng)
        for _, group in groupby(rows, key=lambda row: row.advantage_group_id)
    ]
    groups = [group for group in groups if group]
    parts = [[row for group in part for row in group] for part in _split_without_empty(groups, proportions)]
    for part in parts:
        denominator = sum(row.weight * row.loss_tokens for row in part)
        for row in part:
            row.token_denominator = denominator
    return parts


def _split_without_empty(groups: list[list[TrainRow]], proportions: Sequence[int]) -> list[list[list[TrainRow]]]:
    """Splits the groups into mini-batches, none empty. There are fewer than configured only with fewer groups."""
    parts = split(groups, proportions)
    count = min(len(groups), len(proportions))
    return parts if len(parts) == count else split(groups, [1] * count)


def _weigh_and_select_rows(
    group: list[TrainRow], n: int, train_rows: int | None, rng: np.random.Generator
) -> list[TrainRow]:
    """Sets the weights of one group's rows, and returns those to train on: at most `train_rows` right and wrong each.

    A rollout's several outputs count once, and stay or go together.
    """
    finals = [row for row in group if row.is_final]
    first_round = sum(not row.is_later for row in finals) or n  # a retry has none
    weight = 1.0 if group[0].prefix_len else first_round / len(finals)  # so that a larger group does not count more
    if train_rows and len({(row.correct, row.score) for row in finals}) == 1:  # it has no gradient
        weight = 0.0
    drawn = _subsample_by_correctness(finals, train_rows, rng) if train_rows and weight else None
    for row in group:
        row.group_weight = weight
        if drawn is not None and not row.is_expert:
            row.sampling_weight = drawn.get(row.number, 0.0)
    return [row for row in group if row.weight]


def _subsample_by_correctness(finals: list[TrainRow], count: int, rng: np.random.Generator) -> dict[int, float]:
    """Draws up to `count` right rollouts and as many wrong ones, and returns their sampling weights by number."""
    numbers_by_correctness = defaultdict(list)
    for row in finals:
        if not row.is_expert:
            numbers_by_correctness[row.correct].append(row.number)
    return {
        number: max(1.0, len(numbers) / count)
        for numbers in numbers_by_correctness.values()
        for number in rng.permutation(numbers)[:count].tolist()
    }
