"""The study's tables in Markdown, from the saved scores alone."""

import json

import numpy as np

from benchmarks.study import runs, verdict
from benchmarks.study.arms import ARMS, CANDIDATES, CONTROL, GOAL, ONE_FLAG, STUDIES
from benchmarks.study.sampling import scores
from benchmarks.study.trainer_runs import CHECKS

PRICES = (0.2, 1, 2)  # of a trained row, in rollouts


def _spread(values):
    return f"{np.mean(values):.1f}" + (f" ± {np.std(values, ddof=1):.1f}" if len(values) > 1 else "")


def _rate(rate):
    return f"{rate:.0e}".replace("e-0", "e-")


def _markdown(header, lines):
    rule = ["---"] + ["---:"] * (len(header) - 1)
    return "\n".join(f"| {' | '.join(line + [''] * (len(header) - len(line)))} |" for line in [header, rule, *lines])


def _scores_at(cost, curves):
    """pass@1 and pass@k, each with its spread."""
    return [_spread([curve.at(cost, measure) for curve in curves]) for measure in runs.MEASURES]


def _mean_at(cost, curves, measure):
    return np.mean([curve.at(cost, measure) for curve in curves])


def _starting_scores(arms):
    return [text.removesuffix(" ± 0.0") for text in _scores_at(0, next(iter(arms.values()))[1])]


def recipes(name, arms):
    """One task of the comparison of the recipes."""
    task, budget = STUDIES[name].task, STUDIES[name].budget
    lines = [["the start", "", *_starting_scores(arms), ""]]
    for arm, (rate, curves) in arms.items():
        unscored = ARMS[arm].supervised_passes * task.pool  # a supervised start is scored only at its end
        goal = max(runs.cost_to_reach(GOAL, curves, budget), unscored)
        lines.append([f"`{arm}`", _rate(rate), *_scores_at(budget, curves), f"{goal:,}" if goal < np.inf else "never"])
    header = ["arm", "rate", "pass@1", f"pass@{task.samples}", f"cost of {GOAL:g}%"]
    if all(line[-1] == "never" for line in lines[1:]):
        header.pop()
    return _markdown(header, [line[: len(header)] for line in lines])


def share_of_grpos_cost(curves, grpos, budget, price):
    """The cost at which the curves' mean reaches the best of GRPO's mean, over the cost at which GRPO's does."""
    costs, means = runs.mean_curve(grpos, round(budget * (1 + price) / 2), price)  # GRPO trains on every rollout
    return runs.cost_to_reach(means.max(), curves, round(budget * max(1, price)), price) / costs[means.argmax()]


def _percent(share):
    return f"{share:.0%}" if share < np.inf else "never"


def one_flag(studies):
    """The reported seeds of a GRPO command, with and without the flag."""
    lines = []
    for name, arms in studies.items():
        study, grpos = STUDIES[name], arms[CONTROL][1]
        title = f"**{study.task.name}**, k = {study.task.samples}, {len(study.seeds)} seeds: the start"
        lines.append([title, "", *_starting_scores(arms)])
        for arm, (rate, curves) in arms.items():
            costs = [_percent(share_of_grpos_cost(curves, grpos, study.budget, price)) for price in PRICES]
            lines.append([runs.label(arm), _rate(rate), *_scores_at(study.budget, curves), *costs])
    return _markdown(["", "rate", "pass@1", "pass@k", *(f"cost at a price of {price}" for price in PRICES)], lines)


def headline(studies, chosen):
    """The README's table: the means at the start, and at the end without and with the flag."""
    lines = []
    for name, arms in studies.items():
        study, compared = STUDIES[name], [arms[arm][1] for arm in (CONTROL, chosen)]
        places = [(0, compared[0]), *((study.budget, curves) for curves in compared)]
        means = [" / ".join(f"{_mean_at(*place, measure):.0f}" for measure in runs.MEASURES) for place in places]
        cost = _percent(share_of_grpos_cost(compared[1], compared[0], study.budget, price=1))
        lines.append([f"{study.task.name}, k = {study.task.samples}", *means, cost])
    return _markdown(["pass@1 / pass@k, %", "the start", "GRPO", "with the flag", "cost to match GRPO's best"], lines)


def choice(curves):
    """What the rule read of each candidate, on the seeds of the choice."""
    lines, finalists = [], verdict.finalists(curves)
    for arm in CANDIDATES:
        goals = list(verdict.GOALS) if arm in finalists else ["flag_maze"]
        losses = verdict.losses(curves, arm, [*verdict.SCREENED_ON, *(goals if arm in finalists else ())])
        behind = ", ".join(f"{measure} on {ONE_FLAG[name].task.name}" for name, measure in losses)
        lines.append([f"`{arm}`", behind, *(f"{verdict.progress(curves, arm, name):.2f}" for name in goals)])
    return _markdown(["candidate", "behind GRPO in", "progress on the maze", "on the sums"], lines)


def agreement(out):
    """The runs through main_ppo, beside the loop's."""
    lines = []
    for check in CHECKS:
        files = [list(check.files(out, trainer).values()) for trainer in ("main_ppo", "loop")]
        if all(file.exists() for each in files for file in each):
            both = [[json.loads(file.read_text()) for file in each] for each in files]
            line = [f"`{check.arm}`, {check.task.name}", str(check.seeds)]
            line += [_spread([scores(run["correct"], check.task)[k] for run in each]) for k in (0, 1) for each in both]
            line += [f"{np.mean([run['rollouts'] + run['rows'] for run in each]):,.0f}" for each in both]
            lines.append(line)
    measures = [
        f"{measure}, {trainer}" for measure in ("pass@1", "pass@k", "cost") for trainer in ("`main_ppo`", "loop")
    ]
    return _markdown(["arm and task", "seeds", *measures], lines)
