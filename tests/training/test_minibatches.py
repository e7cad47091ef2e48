import numpy as np
import pytest

from verl_brorl.methods import minibatches
from verl_brorl.rows import TrainRow
from verl_brorl.training import store
from verl_brorl.training.driver.update import partition_mini_batches


def rows_of(count, seed=0):
    lengths = np.random.default_rng(seed).lognormal(8.02, 0.8, count).clip(1, 16_384).astype(int).tolist()
    return [
        TrainRow(f"g{number // 8}", number % 8, 0, 9, size, size, 2, 1, 0, 0) for number, size in enumerate(lengths)
    ]


@pytest.mark.parametrize(
    ("count", "earlier_outputs", "prompts", "sizes"),
    [
        (64, 0, 8, [16] * 4),
        (49, 0, 8, [12, 12, 12, 13]),  # lost rows do not leave a last mini-batch of one
        (40, 0, 5, [16, 16, 8]),  # as in verl
        (66, 2, 8, [13, 13, 13, 13, 14]),  # agent loops with several outputs
        (200, 0, 8, [50] * 4),  # groups that a plan has grown
        (2, 0, 8, [1, 1]),
    ],
)
def test_cut(count, earlier_outputs, prompts, sizes):
    for row in (rows := rows_of(count))[:earlier_outputs]:
        row.is_final = False
    parts = minibatches.split(rows, minibatches.prompts_per_mini_batch(prompts, 2, rows))
    assert [len(part) for part in parts] == sizes
    assert [row for part in parts for row in part] == rows


def test_every_rank_has_an_equal_and_balanced_piece_of_every_mini_batch():
    rows = rows_of(1024)
    partitions = partition_mini_batches([rows[:512], rows[512:]], ranks=4)
    for half in (slice(0, 128), slice(128, 256)):
        pieces = [partition[half] for partition in partitions]
        assert sorted(index for piece in pieces for index in piece) == list(range(4 * half.start, 4 * half.stop))
        tokens = [sum(rows[index].seq_len for index in piece) for piece in pieces]
        assert max(tokens) < 1.03 * min(tokens)


def test_chunks_cover_the_rows_within_their_bounds():
    chunks = list(store.chunk_by_length(rows := rows_of(5000)))
    assert sorted(row.key for chunk in chunks for row in chunk) == sorted(row.key for row in rows)
    assert max(len(chunk) * max(row.seq_len for row in chunk) for chunk in chunks) <= store.CHUNK_TOKENS
