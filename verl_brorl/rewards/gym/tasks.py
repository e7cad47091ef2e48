"""Reasoning Gym's tasks, and what is known of their scorers in version 0.1.25."""

import ast
import itertools
import json
import operator
import re
import threading
from collections.abc import Callable
from fractions import Fraction
from functools import reduce
from types import ModuleType
from typing import Any

import numpy as np
from cachetools import cached

from verl_brorl.errors import UsageError

# Their scorers hand the model's text to `eval`, or to sympy's `parse_expr`, which calls it.
EVALUATED = frozenset({"binary_matrix", "n_queens", "spiral_matrix", "string_insertion"})
ARITHMETIC = frozenset({"countdown", "puzzle24"})
ALGEBRA = frozenset({"intermediate_integration", "polynomial_multiplication", "simple_integration"})
SANDBOXED = EVALUATED | ARITHMETIC | ALGEBRA

# The wrong answers, or those that take no thought, for which a scorer gives full marks.
LAX = {
    "coin_flip": "0, or any first digits of the answer",
    "decimal_arithmetic": "a number that is right to 3 of the 12 digits asked for",
    "game_of_life_halting": "any text",
    "gsm_symbolic": "the answer with a minus sign",
    "number_format": "a number within 0.01",
    "number_sorting": "numbers that are each off by 1",
    "pool_matrix": "numbers that are each off by 1%",
    "puzzle24": "any four numbers that make 24",
    "spell_backward": "the word with more letters after it",
    "string_insertion": "the question's own string, in 19 of 20 puzzles",
}
# What we add to a question, since the verdict depends on it.
UNSAID = {
    "propositional_logic": "Give one short conclusion that follows from the premises together, but from none alone. "
    "Do not merely repeat, join or weaken them.",
    "syllogism": "Assume that each of these groups has at least one member.",
}

_OPERATORS: dict[type, Callable[[Fraction, Fraction], Fraction]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}

_STATEMENT = re.compile(r"(All|No|Some) (\w+) are (not )?(\w+)")
# On -1 for false, 1 for true and 0 for unknown, as in Kleene's logic.
_CONNECTIVES: dict[str, Any] = {
    "¬": np.negative,
    "∧": np.minimum,
    "\N{LOGICAL OR}": np.maximum,
    "→": lambda left, right: np.maximum(-left, right),
    "↔": np.multiply,
}
_MAX_FORMULA_CHARS = 1000


def _evaluate_exactly(node: ast.expr) -> Fraction:
    """Evaluates +, -, * and / on whole numbers as a fraction. Raises `ValueError` for any other expression."""
    match node:
        case ast.Constant(int(number)):
            return Fraction(number)
        case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, operand):
            return _evaluate_exactly(operand) * (-1 if isinstance(sign, ast.USub) else 1)
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](_evaluate_exactly(left), _evaluate_exactly(right))
    raise ValueError("not the four operations on whole numbers")


def _hits_target(answer: str, entry: dict[str, Any]) -> bool:
    """Returns whether the arithmetic expression equals the puzzle's target exactly."""
    try:
        return _evaluate_exactly(ast.parse(answer, mode="eval").body) == entry["metadata"]["target"]
    except (SyntaxError, ValueError, ZeroDivisionError, RecursionError):
        return False


def _equals_gold(answer: str, entry: dict[str, Any]) -> bool:
    return answer == entry["answer"]


def _pattern_check(pattern: str) -> Callable[[str, dict[str, Any]], bool]:
    """Returns a check that the whole answer matches the pattern."""
    return lambda answer, entry: bool(re.fullmatch(pattern, answer, re.IGNORECASE))


def _count_check(item: str) -> Callable[[str, dict[str, Any]], bool]:
    """Returns a check that the pattern `item` occurs as often in the answer as in the gold."""
    return lambda answer, entry: len(re.findall(item, answer)) == len(re.findall(item, entry["answer"]))


# What full marks also require. Most of these scorers skip whatever they do not expect, such as a second answer.
ALSO_REQUIRED = {
    "advanced_geometry": _count_check(r"[\d.]+"),
    "codeio": _equals_gold,  # it takes {} for [], and "1" for 1
    "complex_arithmetic": lambda answer, entry: "nan" not in answer.lower(),  # it takes NaN for a distance of 0
    "countdown": _hits_target,  # it pays a near miss, and `//`, which gets rid of any two numbers
    "figlet_font": lambda answer, entry: answer.replace(" ", "").lower() == entry["answer"].lower(),
    "fraction_simplification": _count_check(r"\d+"),
    "game_of_life": _equals_gold,
    "letter_jumble": _count_check(r"\S+"),
    "polynomial_equations": _count_check(r"[^,]+"),
    "quantum_lock": _pattern_check(r"[ABC\W]+"),  # it finds buttons in any prose
    "sokoban": _pattern_check(r"[LRUD\W]+"),
    "time_intervals": _pattern_check(r"\d+(?: days?)?|(?:\d+ days, *)?\d+:\d+(?::\d+(?:\.\d{3})?)?"),
    "word_sorting": _count_check(r"[^,]+"),
}


def library() -> ModuleType:
    """Imports and returns `reasoning_gym`. Raises `UsageError` if it is not installed."""
    try:
        import reasoning_gym
    except ImportError as error:
        raise UsageError("Reasoning Gym is not installed. Run `pip install 'verl-brorl[gym]'` on every node") from error
    return reasoning_gym


def task_names() -> list[str]:
    """Returns the sorted names of Reasoning Gym's tasks."""
    return sorted(library().factory.DATASETS.keys() - {"composite"})


@cached({}, key=lambda task, config: (task, json.dumps(config)), condition=threading.Condition())
def load_task_scorer(task: str, config: dict[str, Any]) -> Any:
    """Returns Reasoning Gym's function that scores an answer to this task."""
    return library().create_dataset(task, size=1, seed=0, **config).score_answer


# Our own verdicts on `syllogism` and `propositional_logic`, from the metadata that every gold holds.


def is_valid_syllogism(metadata: dict[str, Any]) -> bool:
    """Returns whether the conclusion follows from the premises if no group is empty, as the library assumes.

    The library's own verdict forgets the middle term's rule.
    """
    statements = [_STATEMENT.findall(metadata[name])[0] for name in ("premise1", "premise2", "conclusion")]
    terms = sorted({term for _, subject, _, predicate in statements for term in (subject, predicate)})
    regions = {region for size in range(1, 4) for region in itertools.combinations(terms, size)}
    # Seek a counterexample: each statement empties some regions of the Venn diagram, or needs one of them filled.
    empty, needed = set(), [{region for region in regions if term in region} for term in terms]
    for holds, (quantifier, subject, negation, predicate) in zip((True, True, False), statements, strict=True):
        outside = quantifier == "All" or bool(negation)
        named = {region for region in regions if subject in region and (predicate not in region) == outside}
        if (quantifier == "Some") == holds:
            needed.append(named)
        else:
            empty |= named
    return any(named <= empty for named in needed)


def premises_problem(metadata: dict[str, Any]) -> str | None:
    """Returns why a logic puzzle's premises allow no acceptable conclusion, or None if they allow one."""
    models, inferences = _consequences(metadata)
    if not models.any():
        return "a puzzle whose premises contradict each other"
    return None if inferences.any() else "a puzzle whose premises give nothing new together"


def is_conclusion(answer: str, metadata: dict[str, Any]) -> bool:
    """Returns whether the answer follows from the premises, and has a clause that follows from no premise alone.

    Its clauses are those of its conjunctive normal form, found by distribution alone. So no way of rewriting,
    joining or weakening the premises has such a clause, even if it is equivalent to a formula that has.
    """
    if len(answer) > _MAX_FORMULA_CHARS:
        return False
    try:
        false = _truth_table(answer, metadata) < 0
    except (ValueError, KeyError, RecursionError):  # no formula in the puzzle's variables
        return False
    models, inferences = _consequences(metadata)
    return bool(models.any() and not (false & models).any() and (false & inferences).any())


def _consequences(metadata: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    """Returns two masks over partial assignments: satisfying the premises, and ruled out only by several together."""
    each = [_truth_table(premise, metadata) > 0 for premise in metadata["premises"]]
    models = reduce(np.logical_and, each)
    return models, reduce(np.logical_and, map(_completable, each)) & ~_completable(models)


def _completable(satisfied: np.ndarray) -> np.ndarray:
    """Returns a mask of the partial assignments that can be completed to one in `satisfied`."""
    for axis in range(satisfied.ndim):
        false, _, true = np.moveaxis(satisfied, axis, 0)
        satisfied = np.stack([false, false | true, true], axis)
    return satisfied


def _truth_table(formula: str, metadata: dict[str, Any]) -> np.ndarray:
    """Returns the formula's value under every partial assignment. Each variable has an axis: false, unknown, true."""
    names = metadata["variables"]
    variables = dict(zip(names, np.indices([3] * len(names), np.int8) - 1, strict=True))

    def value(node: Any) -> np.ndarray:
        if node.operator is None:
            return variables[node.left]
        return _CONNECTIVES[node.operator.value](*map(value, filter(None, (node.left, node.right))))

    return value(library().logic.propositional_logic.parse_expr(formula))
