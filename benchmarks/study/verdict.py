"""The stages and the rule of PLAN.md, which pick `adaptive`'s defaults from the saved scores alone."""

from itertools import product

import numpy as np

from benchmarks.study import runs
from benchmarks.study.arms import ARMS, CANDIDATES, CONTROL, CONTROLS, ONE_FLAG, STUDIES

SCREENED_ON = ("flag_cipher", "flag_multiplication")
GOALS = {"flag_maze": 1 / 3, "flag_sums": 1 / 2}  # shares of the budget
LEAST_GAP, REPLAY_MARGIN = 0.5, 1.1


def goal_cost(name):
    return round(GOALS[name] * STUDIES[name].budget)


def _tuning(curves, name, arm, cost=None):
    return runs.finished(curves, runs.runs_of(curves, name, arm, STUDIES[name].tuning_seeds), cost)


def is_behind(mine, theirs, cost, measure):
    """By more than half a point, and by more than twice the standard error of the difference."""
    ends = [np.array([curve.at(cost, measure) for curve in each]) for each in (mine, theirs)]
    error = np.sqrt(sum(each.var(ddof=1) / len(each) for each in ends))
    return bool(ends[1].mean() - ends[0].mean() > max(2 * error, LEAST_GAP))


def losses(curves, arm, names):
    """The tasks and measures on which it ends behind GRPO, on the seeds of the choice."""
    return [
        (name, measure)
        for name, measure in product(names, runs.MEASURES)
        if is_behind(_tuning(curves, name, arm), _tuning(curves, name, CONTROL), STUDIES[name].budget, measure)
    ]


def progress(curves, arm, name):
    """Its gain in pass@1 at the goal's cost, over GRPO's best gain at any cost. At 1 it has met the goal."""
    grpos = runs.mean_curve(_tuning(curves, name, CONTROL), STUDIES[name].budget)[1]
    mine = np.mean([curve.at(goal_cost(name)) for curve in _tuning(curves, name, arm, goal_cost(name))])
    return (mine - grpos[0]) / (grpos.max() - grpos[0])


def finalists(curves):
    """The best with replay, the best without, and the best without at the user's own rate. Empty until all have run."""
    needed = [(name, None) for name in SCREENED_ON] + [("flag_maze", goal_cost("flag_maze"))]
    if not all(_tuning(curves, name, arm, cost) for arm in CANDIDATES for name, cost in needed):
        return []
    ranked = sorted(
        CANDIDATES, key=lambda arm: (len(losses(curves, arm, SCREENED_ON)), -progress(curves, arm, "flag_maze"))
    )
    plain = [arm for arm in ranked if not ARMS[arm].replay]
    kinds = [arm for arm in ranked if ARMS[arm].replay], plain, [arm for arm in plain if ARMS[arm].rate_factor == 1]
    return list(dict.fromkeys(kind[0] for kind in kinds))


def choice(curves):
    """None until the finalists have run to the end on the maze and on the sums."""
    if not (arms := finalists(curves)) or not all(_tuning(curves, name, arm) for arm in arms for name in GOALS):
        return None

    def rank(arm):
        speed = np.mean([progress(curves, arm, name) for name in GOALS])
        return len(losses(curves, arm, [*SCREENED_ON, *GOALS])), -speed / (REPLAY_MARGIN if ARMS[arm].replay else 1)

    return min(arms, key=rank)


def wanted_runs(curves):
    """The runs of all stages that can be named by now, each with the cost that it must reach, in the stages' order."""

    def of(names, arms, kind, cost=None):
        found = [runs.runs_of(curves, name, arm, getattr(STUDIES[name], kind)) for name in names for arm in arms]
        return [(run, cost or STUDIES[run.study].budget) for each in found for run in each]

    def tuning(arm):
        return [
            (run, STUDIES[name].budget)
            for name in ONE_FLAG
            if arm in STUDIES[name].arms
            for run in runs.tuning_runs(name, [arm])
        ]

    last, chosen = finalists(curves), choice(curves)
    wanted = tuning(CONTROL) + of(SCREENED_ON, CANDIDATES, "tuning_seeds")
    wanted += of(["flag_maze"], [arm for arm in CANDIDATES if arm not in last], "tuning_seeds", goal_cost("flag_maze"))
    wanted += of(GOALS, last, "tuning_seeds") + tuning(CONTROLS[1])
    for name in ONE_FLAG:  # the controls' runs need not wait for the choice, which never reads them
        wanted += of([name], [arm for arm in STUDIES[name].arms if arm in (*CONTROLS, chosen)], "seeds")
    return dict(wanted)
