"""Replay, which only the study has: groups that were trained on come back in further mini-batches."""

from collections import deque
from dataclasses import dataclass

STEPS_KEPT, LEAST_MINI_BATCHES = 64, 4


@dataclass(frozen=True)
class Replay:
    uses: int  # of a group, on average
    highest_pass_rate: float = 1.0  # of a group that is kept


class Buffer:
    """A group earns its uses only once the buffer is full enough, so a few lucky ones are never replayed alone."""

    def __init__(self, replay, groups_a_mini_batch, rng):
        self._replay, self._size, self._rng = replay, groups_a_mini_batch, rng
        self._steps, self._credit = deque(maxlen=STEPS_KEPT), 0

    def mini_batches(self, groups):
        """Takes a step's groups, each as its pass rate and its rows. Yields the rows of each replayed mini-batch."""
        self._steps.append([rows for pass_rate, rows in groups if pass_rate <= self._replay.highest_pass_rate])
        kept = [rows for step in self._steps for rows in step]
        if len(kept) < LEAST_MINI_BATCHES * self._size:
            return
        count, self._credit = divmod(self._credit + self._replay.uses * len(self._steps[-1]), self._size)
        for _ in range(count):
            yield [row for index in self._rng.choice(len(kept), self._size, replace=False) for row in kept[index]]
