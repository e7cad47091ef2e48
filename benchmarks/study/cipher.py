"""Three symbols, translated by a fixed key. It was built so that rare successes carry the signal.

The pre-training text has the first symbols nearly always right, and the last ones nearly never.
"""

import random
import string

from benchmarks.study.task import Problem, TinyTask

SYMBOLS = string.ascii_letters[:48]
_BEST, _WORST = 0.95, 0.003
_rng = random.Random("key")
KEY = dict(zip(SYMBOLS, _rng.sample(SYMBOLS, len(SYMBOLS)), strict=True))
MISTAKES = {symbol: _rng.sample([other for other in SYMBOLS if other != KEY[symbol]], 3) for symbol in SYMBOLS}
CHANCES = {symbol: _BEST * (_WORST / _BEST) ** (rank / 47) ** 2 for rank, symbol in enumerate(SYMBOLS)}


def _draw(rng):
    prompt = "".join(rng.choices(SYMBOLS, k=3))
    gold = "".join(KEY[symbol] for symbol in prompt)
    return Problem(prompt, gold, gold)


def _draw_with_mistakes(rng):
    problem = _draw(rng)
    trace = (
        KEY[symbol] if rng.random() < CHANCES[symbol] else rng.choice(MISTAKES[symbol]) for symbol in problem.prompt
    )
    return problem._replace(trace="".join(trace))


CIPHER = TinyTask(
    "cipher",
    f"{SYMBOLS}=",
    prompt_limit=4,
    response_limit=4,
    held_out=[_draw(_rng) for _ in range(256)],
    draw=_draw,
    draw_for_pretraining=_draw_with_mistakes,
    pretraining_batch=128,
)
