"""A way through a maze. The task is that of MaxRL's authors (arXiv 2602.02710); its size and its tokens are ours."""

import random

from benchmarks.study.reward import MOVES, PASSAGES, SIDE, passage
from benchmarks.study.task import Problem, TinyTask

RESPONSE_LIMIT = 17


def _draw(rng):
    """By Prim's algorithm, which leaves one way to each cell."""
    ways, walls, opened = {}, [((0, 0), None, "")], set()
    while walls:
        cell, door, way = walls.pop(rng.randrange(len(walls)))
        if cell not in ways:
            ways[cell] = way
            opened.add(door)
            for move, (down, right) in MOVES.items():
                if door := passage(cell, other := (cell[0] + down, cell[1] + right)):
                    walls.append((other, door, way + move))
    prompt, way = "".join(door for door in PASSAGES.values() if door in opened), ways[SIDE - 1, SIDE - 1]
    return Problem(prompt, prompt, way) if len(way) < RESPONSE_LIMIT else _draw(rng)


_held_out_rng = random.Random("held out")
MAZE = TinyTask(
    "maze",
    f"{''.join(PASSAGES.values())}{''.join(MOVES)}=",
    prompt_limit=SIDE * SIDE,
    response_limit=RESPONSE_LIMIT,
    held_out=[_draw(_held_out_rng) for _ in range(192)],
    draw=_draw,
    draw_for_pretraining=_draw,
    pretraining_batch=32,
    pretraining_steps=500,
    pretraining_rate=2e-3,
    starts_plainly=True,
    layers=3,
    feed_forward=128,
    samples=32,
    mini_batches=1,
)
