"""Packs a rank's rows into few micro-batches under a limit on tokens, in time nearly linear in the rows.

verl tries one count after another, each at a cost of rows times count.
"""

import heapq
import math
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Sequence

Parts = list[list[int]]  # each micro-batch's rows, by their indices

_PARTNERS = 16  # an overfull micro-batch may swap rows with this many of the emptiest


class Packer:
    """Packs rows under a limit. Rows with the same prompt number stay together, and count their shared tokens once."""

    def __init__(self, lengths: Sequence[int], limit: int, prompts: Sequence[tuple[int, int]] = ()) -> None:
        """Finds the tightest packing. `prompts` has each row's prompt number and shared tokens, if any are shared."""
        self._limit, self._pieces, self._sizes = limit, [[row] for row in range(len(lengths))], lengths
        self._fewest = fewest_parts(lengths, limit)
        if prompts:
            pieces, sizes = _cut_groups(lengths, prompts, limit)
            # Beside short prompts, the coarser pieces may leave more room unused than sharing saves.
            if len(fewest := fewest_parts(sizes, limit)) <= len(self._fewest):
                self._pieces, self._sizes, self._fewest = pieces, sizes, fewest

    @property
    def min_count(self) -> int:
        """Returns the fewest micro-batches into which the rows were found to fit."""
        return len(self._fewest)

    def pack(self, count: int) -> Parts:
        """Returns the row indices of exactly `count` micro-batches, from `min_count` up to the number of rows."""
        piece_parts = pack_exactly(self._sizes, self._limit, self._fewest, min(count, len(self._pieces)))
        parts = [[row for piece in part for row in self._pieces[piece]] for part in piece_parts]
        return parts if len(parts) == count else _halve_until(parts, count)


def _cut_groups(lengths: Sequence[int], prompts: Sequence[tuple[int, int]], limit: int) -> tuple[Parts, list[int]]:
    """Cuts each prompt's rows into the fewest pieces that fit. Returns them, and their tokens after sharing."""
    groups, pieces, sizes = defaultdict(list), [], []
    for row, prompt in enumerate(prompts):
        groups[prompt].append(row)
    for (_, shared), rows in groups.items():
        unshared = [lengths[row] - shared for row in rows]
        for part in fewest_parts(unshared, limit - shared):
            pieces.append([rows[index] for index in part])
            sizes.append(shared + sum(unshared[index] for index in part))
    return pieces, sizes


def fewest_parts(lengths: Sequence[int], limit: int) -> Parts:
    """Packs the rows into as few micro-batches under the token limit as it can, and returns their row indices.

    Best fit suits mixed lengths, and even loads suit similar ones. No row may be longer than the limit.
    """
    best = _best_fit(lengths, limit)
    too_few = math.ceil(sum(lengths) / limit) - 1
    count = len(best) - 1  # best fit is seldom beaten, and one failure shows that
    while count > too_few:
        if parts := _even_loads(lengths, limit, count):
            best = parts
        else:
            too_few = count
        count = (too_few + len(best)) // 2
    return best


def pack_exactly(lengths: Sequence[int], limit: int, fewest: Parts, count: int) -> Parts:
    """Returns the row indices of exactly `count` balanced micro-batches, since all ranks need as many.

    The heaviest are in the middle, as in verl.
    """
    parts = _even_loads(lengths, limit, count) or _halve_until(fewest, count)
    # In this order the ranks, which wait for each other, have similar work at each time. Attention is quadratic.
    parts.sort(key=lambda part: sum(lengths[row] * (24576 + lengths[row]) for row in part), reverse=True)
    return [sorted(part) for part in parts[::2][::-1] + parts[1::2]]


def _longest_first(lengths: Sequence[int]) -> list[int]:
    """Returns the row indices in order of falling length."""
    return sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)


def _best_fit(lengths: Sequence[int], limit: int) -> Parts:
    """Packs the rows by best-fit decreasing: each, longest first, joins the fullest micro-batch that has room."""
    parts: Parts = []
    rooms: list[tuple[int, int]] = []  # sorted: the tokens that a part has left, and its number
    for row in _longest_first(lengths):
        if (index := bisect_left(rooms, (lengths[row], 0))) < len(rooms):
            room, number = rooms.pop(index)
        else:
            room, number = limit, len(parts)
            parts.append([])
        parts[number].append(row)
        insort(rooms, (room - lengths[row], number))
    return parts


def _even_loads(lengths: Sequence[int], limit: int, count: int) -> Parts | None:
    """Packs the rows into `count` micro-batches of even size, or returns None if one stays over the limit.

    Each row joins the emptiest micro-batch, and swaps then relieve the overfull ones.
    """
    parts: Parts = [[] for _ in range(count)]
    loads = [(0, number) for number in range(count)]
    for row in _longest_first(lengths):
        load, number = loads[0]
        parts[number].append(row)
        heapq.heapreplace(loads, (load + lengths[row], number))
    loads.sort()
    while loads[-1][0] > limit:
        load, full = loads.pop()
        if not (swap := _best_swap(lengths, parts, full, load, loads[:_PARTNERS])):
            return None
        index, given, taken = swap
        (other_load, other), moved = loads.pop(index), lengths[given] - lengths[taken]
        parts[full][parts[full].index(given)], parts[other][parts[other].index(taken)] = taken, given
        insort(loads, (load - moved, full))
        insort(loads, (other_load + moved, other))
    return parts


def _best_swap(
    lengths: Sequence[int], parts: Parts, full: int, load: int, partners: list[tuple[int, int]]
) -> tuple[int, int, int] | None:
    """Finds the swap of two rows between an overfull micro-batch and a partner that most lowers the heavier one.

    It returns the partner's index and the two rows, or None if no swap helps.
    """
    best, lowest = None, load
    for index, (other_load, other) in enumerate(partners):
        theirs = sorted(parts[other], key=lengths.__getitem__)
        for given in parts[full]:
            ideal = bisect_left(theirs, lengths[given] - (load - other_load) / 2, key=lengths.__getitem__)
            for taken in theirs[max(0, ideal - 1) : ideal + 1]:
                moved = lengths[given] - lengths[taken]
                if (heavier := max(load - moved, other_load + moved)) < lowest:
                    best, lowest = (index, given, taken), heavier
    return best


def _halve_until(fewest: Parts, count: int) -> Parts:
    """Halves the micro-batch with the most rows until there are `count` of them."""
    heap = [(-len(part), part) for part in fewest]
    heapq.heapify(heap)
    while len(heap) < count:
        _, part = heapq.heappop(heap)
        for half in part[::2], part[1::2]:
            heapq.heappush(heap, (-len(half), half))
    return [part for _, part in heap]
