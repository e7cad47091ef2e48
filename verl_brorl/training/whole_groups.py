"""Mini-batches of whole groups, for groups whose size or trained rows follow from their rewards.

A mini-batch divides by its own weighted tokens. A rescued row that was parted from its group's many wrong ones would
cancel its own small weight there, and keep its large advantage.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby

import numpy as np

from verl_brorl.training import minibatches
from verl_brorl.training.store import TrainRow


def cut(
    rows: Sequence[TrainRow], proportions: Sequence[int], train_rows: int | None, rng: np.random.Generator
) -> list[list[TrainRow]]:
    """Sets the weights and denominators of `rows`, which come group by group, and deals out those to be trained on."""
    groups = [_weigh(list(group), train_rows, rng) for _, group in groupby(rows, key=lambda row: row.uid)]
    groups = [group for group in groups if group]
    parts = [[row for group in part for row in group] for part in _deal(groups, proportions)]
    for part in parts:
        denominator = sum(row.weight * row.loss_tokens for row in part)
        for row in part:
            row.token_denominator = denominator
    return parts


def _deal(groups: list[list[TrainRow]], proportions: Sequence[int]) -> list[list[list[TrainRow]]]:
    """No mini-batch is empty, and there are fewer than configured only if there are fewer groups."""
    parts = minibatches.cut(groups, proportions)
    count = min(len(groups), len(proportions))
    return parts if len(parts) == count else minibatches.cut(groups, [1] * count)


def _weigh(group: list[TrainRow], train_rows: int | None, rng: np.random.Generator) -> list[TrainRow]:
    """Returns the rows to be trained on. A rollout's several outputs count once, and stay or go together."""
    finals = [row for row in group if row.is_final]
    weight = sum(not row.is_later for row in finals) / len(finals)  # so that growing does not make a prompt count more
    if train_rows and len({(row.correct, row.score) for row in finals}) == 1:  # it has no gradient
        weight = 0.0
    drawn = _draw(finals, train_rows, rng) if train_rows and weight else None
    for row in group:
        row.group_weight = weight
        if drawn is not None and not row.is_expert:
            row.sampling_weight = drawn.get(row.number, 0.0)
    return [row for row in group if row.weight]


def _draw(finals: list[TrainRow], count: int, rng: np.random.Generator) -> dict[int, float]:
    """Up to `count` right rollouts and as many wrong ones, by number, each with the rollouts that it stands for."""
    kinds = defaultdict(list)
    for row in finals:
        if not row.is_expert:
            kinds[row.correct].append(row.number)
    return {
        number: max(1.0, len(numbers) / count)
        for numbers in kinds.values()
        for number in rng.permutation(numbers)[:count].tolist()
    }
