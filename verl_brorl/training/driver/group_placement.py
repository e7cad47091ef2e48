"""Under `brorl.share_prompts`, gives each rank as many rows, and keeps a group together as far as balance allows."""

import heapq
import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from verl.utils.seqlen_balancing import calculate_workload

from verl_brorl.rows import Row

_BALANCED = 1.02  # the busiest rank's work over the mean, below which smaller pieces cannot gain much


def partition_groups(rows: Sequence[Row], ranks: int) -> list[list[int]]:
    """Returns each rank's row indices: equally many, balanced in work, and with groups kept together where possible.

    It tries ever smaller pieces of groups, and keeps the placement whose busiest rank has the least work.
    """
    placer = _Placer(rows, ranks)
    best = placer.place_in_order()
    size = min(max(map(len, placer.groups)), len(rows) // ranks)
    while max(best.loads) > _BALANCED * sum(best.loads) / ranks and size:
        best = min(best, placer.place_in_pieces(size), key=lambda placement: max(placement.loads))
        size = math.ceil(size / 2) if size > 1 else 0
    return [[row for rows in groups.values() for row in rows] for groups in best.assigned]


class _Placement:
    """Each rank's rows by group, its workload, and how many more rows it takes."""

    def __init__(self, ranks: int, rows: int) -> None:
        self.loads, self.free_slots = [0] * ranks, [rows // ranks] * ranks
        self.assigned: list[dict[int, list[int]]] = [{} for _ in range(ranks)]


class _Placer:
    """Assigns groups of rows to ranks. A rank computes each of its groups' prompts once."""

    def __init__(self, rows: Sequence[Row], ranks: int) -> None:
        by_prompt = defaultdict(list)
        for index, row in enumerate(rows):
            by_prompt[row.uid, row.prompt_len].append(index)
        self.groups, self._ranks = list(by_prompt.values()), ranks
        prompt_work = calculate_workload(np.array([row.prompt_len - 1 for row in rows]))
        self._response_work = (calculate_workload(np.array([row.seq_len for row in rows])) - prompt_work).tolist()
        self._prompt_work = prompt_work.tolist()

    def place_in_order(self) -> _Placement:
        """Returns the placement that fills one rank after another, which computes the fewest prompts."""
        placement, rank = _Placement(self._ranks, len(self._response_work)), 0
        for group, rows in enumerate(self.groups):
            while rows := self._assign(placement, rank, group, rows):
                rank += 1
        return placement

    def place_in_pieces(self, size: int) -> _Placement:
        """Cuts groups into pieces of at most `size` rows, and assigns each to the least loaded rank with room.

        Pieces with the costliest rows go first.
        """
        pieces = []
        for group, rows in enumerate(self.groups):
            count, by_work = math.ceil(len(rows) / size), sorted(rows, key=self._response_work.__getitem__)
            pieces += [(group, by_work[first::count]) for first in range(count)]
        pieces.sort(key=lambda piece: self._workload(piece[1], with_prompt=True) / len(piece[1]), reverse=True)
        placement, idlest = (
            _Placement(self._ranks, len(self._response_work)),
            [(0, rank) for rank in range(self._ranks)],
        )
        for group, rows in pieces:
            while rows:
                _, rank = heapq.heappop(idlest)
                rows = self._assign(placement, rank, group, rows)
                if placement.free_slots[rank]:
                    heapq.heappush(idlest, (placement.loads[rank], rank))
        return placement

    def _assign(self, placement: _Placement, rank: int, group: int, rows: list[int]) -> list[int]:
        """Assigns to the rank as many of the rows as it has room for, and returns the rest."""
        if taken := rows[: placement.free_slots[rank]]:
            placement.loads[rank] += self._workload(taken, with_prompt=group not in placement.assigned[rank])
            placement.assigned[rank].setdefault(group, []).extend(taken)
            placement.free_slots[rank] -= len(taken)
        return rows[len(taken) :]

    def _workload(self, rows: list[int], with_prompt: bool) -> int:
        """Returns the estimated compute of these rows of one group, with or without one copy of their prompt."""
        return sum(self._response_work[row] for row in rows) + (self._prompt_work[rows[0]] if with_prompt else 0)
