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
    """Returns each rank's indices, group by group. It tries ever smaller pieces of groups, for the least time."""
    placer = _Placer(rows, ranks)
    best = placer.in_order()
    size = min(max(map(len, placer.groups)), len(rows) // ranks)
    while max(best.loads) > _BALANCED * sum(best.loads) / ranks and size:
        best = min(best, placer.in_pieces(size), key=lambda placement: max(placement.loads))
        size = math.ceil(size / 2) if size > 1 else 0
    return [[row for rows in groups.values() for row in rows] for groups in best.held]


class _Placement:
    """Each rank's rows, by their group, and its work."""

    def __init__(self, ranks: int, rows: int) -> None:
        self.loads, self.rooms = [0] * ranks, [rows // ranks] * ranks
        self.held: list[dict[int, list[int]]] = [{} for _ in range(ranks)]


class _Placer:
    def __init__(self, rows: Sequence[Row], ranks: int) -> None:
        by_prompt = defaultdict(list)
        for index, row in enumerate(rows):
            by_prompt[row.uid, row.prompt_len].append(index)
        self.groups, self._ranks = list(by_prompt.values()), ranks
        of_prompt = calculate_workload(np.array([row.prompt_len - 1 for row in rows]))
        self._own = (calculate_workload(np.array([row.seq_len for row in rows])) - of_prompt).tolist()
        self._of_prompt = of_prompt.tolist()

    def in_order(self) -> _Placement:
        """Fills one rank after another, which computes the fewest prompts."""
        placement, rank = _Placement(self._ranks, len(self._own)), 0
        for group, rows in enumerate(self.groups):
            while rows := self._give(placement, rank, group, rows):
                rank += 1
        return placement

    def in_pieces(self, size: int) -> _Placement:
        """Gives pieces of at most `size` rows to the idlest rank that has room, those with the costliest rows first."""
        pieces = []
        for group, rows in enumerate(self.groups):
            count, by_work = math.ceil(len(rows) / size), sorted(rows, key=self._own.__getitem__)
            pieces += [(group, by_work[first::count]) for first in range(count)]
        pieces.sort(key=lambda piece: self._work(piece[1], with_prompt=True) / len(piece[1]), reverse=True)
        placement, idlest = _Placement(self._ranks, len(self._own)), [(0, rank) for rank in range(self._ranks)]
        for group, rows in pieces:
            while rows:
                _, rank = heapq.heappop(idlest)
                rows = self._give(placement, rank, group, rows)
                if placement.rooms[rank]:
                    heapq.heappush(idlest, (placement.loads[rank], rank))
        return placement

    def _give(self, placement: _Placement, rank: int, group: int, rows: list[int]) -> list[int]:
        """Gives the rank as many of the rows as it has room for, and returns the rest."""
        if taken := rows[: placement.rooms[rank]]:
            placement.loads[rank] += self._work(taken, with_prompt=group not in placement.held[rank])
            placement.held[rank].setdefault(group, []).extend(taken)
            placement.rooms[rank] -= len(taken)
        return rows[len(taken) :]

    def _work(self, rows: list[int], with_prompt: bool) -> int:
        return sum(self._own[row] for row in rows) + (self._of_prompt[rows[0]] if with_prompt else 0)
