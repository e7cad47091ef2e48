"""Where each run's validations are read, so that methods are compared at the same cost."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from verl_brorl.analysis.costs import Cost
from verl_brorl.analysis.runs import Run

# A straight line's error grows with the product of the distances to its ends, here as shares of the cost. This admits
# a validation within 2% of the cost, or two that are 28% of it apart.
_CLOSE_ENOUGH = 0.02


@dataclass(frozen=True)
class Reading:
    """A run at one cost, on the straight line between the validations of two steps."""

    run: Run
    steps: tuple[int, int]
    share: float = 0.0  # of the way from the first to the second
    is_coarse: bool = False  # they are so far off that the run could have had either's score
    spent: float | None = None

    @classmethod
    def at_step(cls, run: Run, step: int, cost: Cost) -> Self:
        """Returns the reading at this step's validation, with the cost spent up to it."""
        return cls(run, (step, step), spent=float(run.spent_by([step], cost)[0]) if run.history.steps else None)

    @classmethod
    def at_cost(cls, run: Run, budget: float, cost: Cost) -> Self | None:
        """Returns the reading at a cost of `budget`, between the two validations around it.

        It is None if the run's first validation comes clearly after that cost.
        """
        steps = sorted(step for step, counts in run.lineage.validations.items() if counts)
        spent = run.spent_by(steps, cost) / budget
        if not (reached := int(np.searchsorted(spent, 1, side="right"))):
            return cls.at_step(run, steps[0], cost) if spent[0] - 1 <= _CLOSE_ENOUGH else None
        if spent[reached - 1] == 1:
            return cls.at_step(run, steps[reached - 1], cost)
        early, late = 1 - spent[reached - 1], spent[reached] - 1
        around = steps[reached - 1], steps[reached]
        return cls(run, around, early / (early + late), bool(early * late > _CLOSE_ENOUGH), budget)


@dataclass(frozen=True)
class Readings:
    by_method: dict[str, list[Reading]]  # the control first, and a reading for each seed
    cost: Cost
    rivals: Sequence[str] = ()  # the methods that should be read at one cost. The others are read at their ends
    cheapest: Reading | None = None  # which sets that cost. None if they cannot be
    obstacle: str = ""  # why not


def read_at_equal_cost(methods: Mapping[str, Sequence[Run]], cost: Cost) -> Readings:
    """Chooses where each run's score is read: at the cost that the cheapest run had reached at its last validation.

    Every run must have a validation.
    """
    ends = {
        method: [Reading.at_step(run, run.validated_steps[-1], cost) for run in seeds]
        for method, seeds in methods.items()
    }
    rivals = [method for method, seeds in ends.items() if all(each.spent for each in seeds)]
    rivals = [method for method in rivals if not _is_only_a_parent(method, methods)]
    if len(ends) > 2 and _is_only_a_parent(first := next(iter(ends)), methods):
        ends[first] = ends.pop(first)  # the runs that continue it are compared with one another
    if len(rivals) < 2:
        return Readings(ends, cost)
    compared = [each for method in rivals for each in ends[method]]
    if len({each.run.unlogged_steps for each in compared}) > 1:
        return Readings(ends, cost, rivals, obstacle="their logs lack different numbers of steps")
    cheapest = min(compared, key=lambda each: each.spent or 0)
    at_cost = {each.run.name: Reading.at_cost(each.run, cheapest.spent or 0, cost) for each in compared}
    if late := [name for name, reading in at_cost.items() if reading is None]:
        return Readings(
            ends, cost, rivals, obstacle=f"{late[0]} has no validation as early as {cheapest.run.name}'s last"
        )
    by_method = {method: [at_cost.get(each.run.name) or each for each in seeds] for method, seeds in ends.items()}
    return Readings(by_method, cost, rivals, cheapest)


def _is_only_a_parent(method: str, methods: Mapping[str, Sequence[Run]]) -> bool:
    """Returns whether the method is only the starting point of other runs, and so is not compared at equal cost.

    A run that others continue is their rival only if it went on itself, and is the control or the only rival.
    """
    own = {run.name: run for run in methods[method]}
    others = (run for name, seeds in methods.items() if name != method for run in seeds)
    forks = [(own[run.parent.name], run.first_step) for run in others if run.parent and run.parent.name in own]
    went_on = all(parent.validated_steps[-1] > step for parent, step in forks)
    return bool(forks) and not (went_on and (len(methods) == 2 or method == next(iter(methods))))
