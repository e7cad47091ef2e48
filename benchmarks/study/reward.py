"""The rewards of the study's tiny tasks, of 0 or 1. main_ppo loads this file by itself."""

import string

SIDE = 6
MOVES = {"^": (-1, 0), "v": (1, 0), "<": (0, -1), ">": (0, 1)}
_NEIGHBOURS = [
    ((row, column), (row + down, column + right))
    for row in range(SIDE)
    for column in range(SIDE)
    for down, right in ((0, 1), (1, 0))
    if max(row + down, column + right) < SIDE
]
# The character of the passage between two cells of a maze, in their order.
PASSAGES = dict(zip(_NEIGHBOURS, (string.ascii_letters + string.digits).replace("v", ""), strict=False))


def passage(cell, other):
    return PASSAGES.get((min(cell, other), max(cell, other)))


def _leads_out(moves, passages):
    cell = (0, 0)
    for move in moves:
        down, right = MOVES.get(move, (0, 0))
        if not (door := passage(cell, cell := (cell[0] + down, cell[1] + right))) or door not in passages:
            return False
    return cell == (SIDE - 1, SIDE - 1)


def _spells(columns, product):
    """The figures and the inner carries are only working."""
    is_whole = columns.isdigit() and len(columns) % 3 == 0
    return is_whole and (columns[-2] + columns[::-3]).removeprefix("0") == product


def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    judge = {"cipher": str.__eq__, "multiplication": _spells, "maze": _leads_out}[data_source]
    right = float(judge(solution_str, ground_truth))
    return {"score": right, "acc": right}
