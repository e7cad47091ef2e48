"""A number times one digit, a column at a time. RL can only sharpen what the model knows of this."""

import random

from benchmarks.study.task import Problem, TinyTask

LENGTHS = {4: 1, 5: 1, 6: 1, 7: 1}  # each with its weight
PRETRAINING_LENGTHS = {3: 81, 4: 27, 5: 9, 6: 3, 7: 1}


def problem(number, digit):
    """The trace has each column's figure, carry and digit, from the right: 4821*7 gives 107 214 857 433, for 33747."""
    columns, carry = [], 0
    for figure in reversed(str(number)):
        total = int(figure) * digit + carry
        columns.append(f"{figure}{total:02}")
        carry = total // 10
    return Problem(f"{number}*{digit}", str(number * digit), "".join(columns))


def _of_length(rng, length):
    return problem(rng.randrange(10 ** (length - 1), 10**length), rng.randrange(2, 10))


def _drawer(lengths):
    return lambda rng: _of_length(rng, rng.choices(list(lengths), list(lengths.values()))[0])


_held_out_rng = random.Random("held out")
MULTIPLICATION = TinyTask(
    "multiplication",
    "0123456789*=_",
    prompt_limit=10,
    response_limit=22,
    held_out=[_of_length(_held_out_rng, length) for length in LENGTHS for _ in range(64)],
    draw=_drawer(LENGTHS),
    draw_for_pretraining=_drawer(PRETRAINING_LENGTHS),
    pretraining_batch=32,
)
