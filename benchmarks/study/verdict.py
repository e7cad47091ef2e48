"""The rule of PLAN.md that picks `adaptive`'s defaults, from the saved scores alone."""

import numpy as np

from benchmarks.study import runs
from benchmarks.study.arms import CANDIDATES, STUDIES

TODAY, CONTROL = "adaptive", "grpo"
TINY = ("maze", "cipher", "multiplication")


def _ends(curves, name, arm, measures):
    """For each seed, the mean of these measures at the budget."""
    seeds = runs.reported(curves, name)[arm][1]
    return np.array([np.mean([curve.at(STUDIES[name].budget, each) for each in measures]) for curve in seeds])


def is_behind(curves, name, arm, other, measures):
    """By more than twice the standard error of the difference."""
    mine, theirs = (_ends(curves, name, each, measures) for each in (arm, other))
    error = np.sqrt(sum(each.var(ddof=1) / len(each) for each in (mine, theirs)))
    return bool(theirs.mean() - mine.mean() > 2 * error)


def losses(curves, arm, names):
    """The tasks and measures on which it is behind GRPO."""
    pairs = [(name, measure) for name in names for measure in runs.MEASURES]
    return [(name, measure) for name, measure in pairs if is_behind(curves, name, arm, CONTROL, [measure])]


def share_of_cost(curves, arm):
    """The cost at which it reaches GRPO's best pass@1 on the maze, over that at which GRPO does."""
    arms, budget = runs.reported(curves, "maze"), STUDIES["maze"].budget
    best = runs.mean_curve(arms[CONTROL][1], budget)[1].max()
    mine, grpos = (runs.cost_to_reach(best, arms[each][1], budget) for each in (arm, CONTROL))
    return mine / grpos if grpos else np.inf


def mean_on_the_maze(curves, arm):
    return _ends(curves, "maze", arm, runs.MEASURES).mean()


def is_ready(curves):
    return all({CONTROL, *CANDIDATES} <= runs.reported(curves, name).keys() for name in TINY)


def _standing(curves, arm):
    """The lower, the better."""
    return len(losses(curves, arm, TINY)), share_of_cost(curves, arm) > 1 / 3


def best_candidate(curves):
    """Of those that differ from today's defaults. It is the one that the pretrained model gets."""
    others = [arm for arm in CANDIDATES if arm != TODAY]
    return min(others, key=lambda arm: (_standing(curves, arm), -mean_on_the_maze(curves, arm)))


def default(curves):
    """Once the pretrained model has run too."""
    best = best_candidate(curves)
    standings = {
        arm: (len(losses(curves, arm, [*TINY, "puzzles"])), _standing(curves, arm)[1]) for arm in (TODAY, best)
    }
    if standings[TODAY] != standings[best]:
        return min(standings, key=standings.get)
    return best if is_behind(curves, "maze", TODAY, best, runs.MEASURES) else TODAY
