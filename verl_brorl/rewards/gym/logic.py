"""Our own verdicts on `syllogism` and `propositional_logic`, from the metadata that every gold holds."""

import itertools
import re
from functools import reduce
from typing import Any

import numpy as np

from verl_brorl.rewards.gym.tasks import library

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


def follows(metadata: dict[str, Any]) -> bool:
    """Whether a syllogism is valid if no group is empty, as the library assumes. It forgets the middle term's rule."""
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
    """Why `is_conclusion` holds for no answer, or None."""
    models, inferences = _consequences(metadata)
    if not models.any():
        return "a puzzle whose premises contradict each other"
    return None if inferences.any() else "a puzzle whose premises give nothing new together"


def is_conclusion(answer: str, metadata: dict[str, Any]) -> bool:
    """Whether the answer follows, and has a clause that follows from no premise alone.

    Its clauses are those of its conjunctive normal form, found by distribution alone. So no way of rewriting,
    joining or weakening the premises has such a clause, even if it is equivalent to a formula that has.
    """
    if len(answer) > _MAX_FORMULA_CHARS:
        return False
    try:
        false = _values(answer, metadata) < 0
    except (ValueError, KeyError, RecursionError):  # no formula in the puzzle's variables
        return False
    models, inferences = _consequences(metadata)
    return bool(models.any() and not (false & models).any() and (false & inferences).any())


def _consequences(metadata: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    """The partial assignments that satisfy the premises, and those that only several premises together rule out."""
    each = [_values(premise, metadata) > 0 for premise in metadata["premises"]]
    models = reduce(np.logical_and, each)
    return models, reduce(np.logical_and, map(_completable, each)) & ~_completable(models)


def _completable(satisfied: np.ndarray) -> np.ndarray:
    for axis in range(satisfied.ndim):
        false, _, true = np.moveaxis(satisfied, axis, 0)
        satisfied = np.stack([false, false | true, true], axis)
    return satisfied


def _values(formula: str, metadata: dict[str, Any]) -> np.ndarray:
    """Its value under every partial assignment. Each variable has an axis: false, unknown, true."""
    names = metadata["variables"]
    variables = dict(zip(names, np.indices([3] * len(names), np.int8) - 1, strict=True))

    def value(node: Any) -> np.ndarray:
        if node.operator is None:
            return variables[node.left]
        return _CONNECTIVES[node.operator.value](*map(value, filter(None, (node.left, node.right))))

    return value(library().logic.propositional_logic.parse_expr(formula))
