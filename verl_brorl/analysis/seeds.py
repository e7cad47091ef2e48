"""Tells a method's independent seeds from copies of one run, by what their logs hold."""

from collections.abc import Callable, Sequence

import numpy as np

from verl_brorl.analysis.runs import Run
from verl_brorl.run_log import Step


def find_copies(seeds: Sequence[Run]) -> dict[str, str]:
    """Returns the name of each run that repeats another, with that one's. The longest of them is the original."""
    originals: list[Run] = []
    found = {}
    for run in sorted(seeds, key=lambda run: -max(run.validated_steps, default=0)):
        if original := next((each for each in originals if _is_copy(run, each)), None):
            found[run.name] = original.name
        else:
            originals.append(run)
    return found


def share_prompt_order(seeds: Sequence[Run]) -> bool:
    """Returns whether there are several seeds, and all sampled the same prompts at the same steps."""
    return len(seeds) > 1 and all(_agree_at_shared_steps(seeds[0], run, _same_prompts) for run in seeds[1:])


def _is_copy(run: Run, other: Run) -> bool:
    """Returns whether two runs have the same results at every step that both have logged."""
    if not _agree_at_shared_steps(run, other, _same_results):
        return False
    # Without visits, a step's few figures could agree by chance.
    steps = run.history.validations.keys() & other.history.validations.keys()
    has_visits = all(step.visits is not None for step in run.history.steps.values())
    return has_visits or all(set(run.history.validations[s]) == set(other.history.validations[s]) for s in steps)


def _agree_at_shared_steps(run: Run, other: Run, same: Callable[[Step, Step], bool]) -> bool:
    """Returns whether the runs have steps in common, and `same` holds for each of them."""
    ours, theirs = run.history.steps, other.history.steps
    shared = (step for step in ours if step in theirs)
    return not ours.keys().isdisjoint(theirs) and all(same(ours[step], theirs[step]) for step in shared)


def _same_prompts(step: Step, other: Step) -> bool:
    """Returns whether two steps sampled the same problems. It is false if either does not log them."""
    if step.visits is None or other.visits is None:
        return False
    ours, theirs = (np.sort(each["problem"][each["samples"] > 0]) for each in (step.visits, other.visits))
    return np.array_equal(ours, theirs)


def _same_results(step: Step, other: Step) -> bool:
    """Returns whether two steps have equal accuracy, rollouts and counts for each problem, or failing those, tokens."""
    if (step.accuracy, step.rollouts) != (other.accuracy, other.rollouts):
        return False
    if step.visits is None or other.visits is None:
        return step.generated_tokens == other.generated_tokens
    return np.array_equal(np.sort(step.visits), np.sort(other.visits))
