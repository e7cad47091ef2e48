import numpy as np
import pytest

from verl_brorl.methods import minibatches
from verl_brorl.rows import TrainRow


def group(uid, right, wrong, first=8, experts=0, outputs=1):
    kinds = [(False, False)] * wrong + [(True, False)] * right + [(True, True)] * experts
    return [
        TrainRow(
            uid,
            number,
            output,
            1,
            1,
            1 + number % 3,
            2,
            1,
            0,
            0,
            correct=correct,
            is_expert=is_expert,
            is_later=number >= first,
            is_final=output == outputs - 1,
        )
        for number, (correct, is_expert) in enumerate(kinds)
        for output in range(outputs)
    ]


def cut(rows, proportions=(1,), train_rows=4):
    return minibatches.split_whole_groups(rows, 8, proportions, train_rows, np.random.default_rng(0))


@pytest.mark.parametrize(
    ("rows", "train_rows", "weights"),
    [
        (group("a", 3, 5), 4, [1.25] * 4 + [1] * 3),
        (group("a", 6, 58), 4, [58 / 4 / 8] * 4 + [6 / 4 / 8] * 4),
        (group("a", 0, 8, experts=1), 4, [2 * 8 / 9] * 4 + [8 / 9]),
        (group("a", 0, 8, experts=2), 1, [8 * 0.8, 0.8, 0.8]),
        (group("a", 1, 15, outputs=2), 1, [7.5, 7.5, 0.5, 0.5]),
        (group("a", 0, 16), None, [0.5] * 16),
        (group("a", 1, 31, first=0), 4, [31 / 4 / 4] * 4 + [1 / 4]),  # a retry
    ],
)
def test_a_drawn_row_stands_for_its_kind_and_a_group_weighs_as_its_first_round(rows, train_rows, weights):
    (part,) = cut(rows, train_rows=train_rows)
    assert [row.weight for row in part] == pytest.approx(weights)
    assert part == [row for row in rows if row.weight]
    assert sum(row.weight for row in part if row.is_final) == pytest.approx(8)
    assert {row.token_denominator for row in part} == {sum(row.weight * row.loss_tokens for row in part)}


@pytest.mark.parametrize(("right", "wrong"), [(8, 0), (0, 8)])
def test_a_group_of_one_kind_is_trained_on_if_its_scores_differ(right, wrong):
    rows = group("a", right, wrong)
    rows[0].score = 0.5
    assert [[row.weight for row in part] for part in cut(rows)] == [[2] * 4]


def test_groups_with_no_gradient_are_not_trained_on():
    rows = group("a", 8, 0) + group("b", 0, 512) + group("c", 7, 0, experts=1)
    assert cut(rows) == []
    assert not any(row.weight for row in rows)


@pytest.mark.parametrize(
    ("mixed", "proportions", "counts"),
    [
        (8, [2] * 4, [2] * 4),
        (5, [2] * 4, [1, 1, 1, 2]),
        (3, [2] * 4, [1] * 3),
        (5, [2, 2, 1], [2, 2, 1]),
        (2, [1, 9], [1, 1]),
    ],
)
def test_no_group_is_parted_and_no_mini_batch_is_empty(mixed, proportions, counts):
    rows = [row for uid in range(mixed) for row in group(f"m{uid}", 1, 7 + 56 * (uid % 2)) + group(f"e{uid}", 8, 0)]
    assert [len({row.uid for row in part}) for part in cut(rows, proportions)] == counts
