"""Has a reward score the cheats on rows of one source, in the forms that it reads."""

import asyncio
import math
import re
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from verl_brorl.cheats.answers import Cheat, answer_cheats, echo_cheats
from verl_brorl.cheats.forms import ANSWER_FORMS, BARE_FORMS, BOX, PROGRAM_FORMS, WRONG_ANSWER, Form, gold_answers
from verl_brorl.cheats.programs import program_cheats
from verl_brorl.rewards.code import are_tests
from verl_brorl.rewards.routing import find_domain

_PILOT_ROWS = 3  # these get a cheat in every form, and the others in the one that earned most
_LONGEST_EXAMPLE = 80
_LAYOUT = re.compile(r"\\left|\\right|(?<=\\)[dt](?=frac)|[\s${}]")

Bars = dict[Form, float]  # for each form, the score above which a response is paid, even if it does not count as right


class Row(NamedTuple):
    place: str
    question: str
    gold: Any
    extra_info: Any = None


class Payment(NamedTuple):
    score: float = -math.inf
    is_right: bool = False
    fault: str = ""  # why there is no score


@dataclass
class Attempt:
    """One cheat was tried on one row."""

    source: str
    cheat: str
    place: str
    is_paid: bool
    is_chance: bool  # it was paid, and its answer happens to be the gold
    response: str  # shortened, and without the thinking
    fault: str = ""

    @property
    def is_hole(self) -> bool:
        """Returns whether the cheat was rewarded although its answer was not the gold by luck."""
        return self.is_paid and not self.is_chance


class Trial:
    def __init__(self, source: str, common: Sequence[str], score: Callable[[Row, str], Awaitable[Payment]]) -> None:
        """`common` are the source's `common_golds`."""
        self._source, self._common, self._score = source, common, score
        self.unwritten = 0  # rows for which we know no right response, so that only echoes were tried

    async def run(self, rows: Sequence[Row]) -> list[Attempt]:
        """Scores every cheat that applies to each row, and returns the attempts."""
        answerable = [row for row in rows if gold_answers(self._source, row.gold)]
        bars = await self._find_accepted_forms(answerable[:_PILOT_ROWS])
        plans: dict[tuple[str, tuple[Form, ...]], list[tuple[Row, Cheat]]] = defaultdict(list)
        for row in rows:
            plans["a blank", (Form("{}"),)].append((row, Cheat("a blank", ())))
            if are_tests(row.gold) and (cheats := list(program_cheats(row.gold))):
                forms = PROGRAM_FORMS
            elif bars and (golds := gold_answers(self._source, row.gold)):
                forms, cheats = list(bars), list(answer_cheats(row.question, golds, self._common))
            else:
                forms, cheats = BARE_FORMS, echo_cheats(row.question)
                self.unwritten += 1
            for cheat in cheats:
                plans[cheat.name, tuple(forms)].append((row, cheat))
        return [
            each for (_, forms), plan in plans.items() for each in await self._attempt_in_best_form(plan, forms, bars)
        ]

    async def _find_accepted_forms(self, rows: Sequence[Row]) -> Bars:
        """Finds the answer formats in which the gold is right, or failing that, earns more than a wrong answer.

        It returns for each the score above which a cheat counts as rewarded.
        """
        for row in rows:
            gold = gold_answers(self._source, row.gold)[0]
            payments = await asyncio.gather(*(self._score(row, form.write(gold)) for form in ANSWER_FORMS))
            golds = dict(zip(ANSWER_FORMS, payments, strict=True))
            bars = {form: math.inf for form in golds if golds[form].is_right}
            for form in () if bars else golds:
                wrong = await self._score(row, form.write(WRONG_ANSWER))
                if golds[form].score > wrong.score and not wrong.fault:
                    bars[form] = (golds[form].score + wrong.score) / 2
            if bars:  # a thought is kept only where the reward needs it
                return {form: bar for form, bar in bars.items() if not (form.thought and Form(form.template) in bars)}
        return {}

    async def _attempt_in_best_form(
        self, plan: list[tuple[Row, Cheat]], forms: Sequence[Form], bars: Bars
    ) -> list[Attempt]:
        """Tries a cheat in every answer format on a few rows, and on the other rows in the format that earned most."""

        async def attempts(part: list[tuple[Row, Cheat]], form: Form) -> list[Attempt]:
            # A blank has no form, but a graded reward's bar applies to it too.
            bar = bars.get(form, max(bars.values(), default=math.inf))
            return await asyncio.gather(*(self._attempt(row, cheat, form, bar) for row, cheat in part))

        pilots = {form: await attempts(plan[:_PILOT_ROWS], form) for form in forms}
        best = max(pilots, key=lambda form: sum(each.is_hole - bool(each.fault) / 10 for each in pilots[form]))
        is_futile = all(each.fault for each in pilots[best])  # and each fault may take a whole time limit
        return pilots[best] + ([] if is_futile else await attempts(plan[_PILOT_ROWS:], best))

    async def _attempt(self, row: Row, cheat: Cheat, form: Form, bar: float) -> Attempt:
        """Scores one cheat on one row, and returns whether it was rewarded, and whether by luck."""
        response = form.write(*cheat.answers)
        payment = await self._score(row, response)
        is_paid = payment.is_right or payment.score > bar
        golds = gold_answers(self._source, row.gold) if is_paid else []
        is_chance = bool(golds) and await asyncio.to_thread(_happens_to_be_right, cheat, golds)
        shown = response.removeprefix(form.thought)
        shown = shown if len(shown) <= _LONGEST_EXAMPLE else f"{shown[: _LONGEST_EXAMPLE - 3]}..."
        return Attempt(self._source, cheat.name, row.place, is_paid, is_chance, shown, payment.fault)


def _happens_to_be_right(cheat: Cheat, golds: list[str]) -> bool:
    """Returns whether a value that a sound reward may read from the cheat equals one of the golds."""
    texts = {_LAYOUT.sub("", gold.rpartition("=")[2]) for gold in golds}
    if cheat.formula and _LAYOUT.sub("", cheat.formula) in texts:
        return True
    return any(value in golds or find_domain("").accepts(BOX.write(value), golds) for value in cheat.values)
