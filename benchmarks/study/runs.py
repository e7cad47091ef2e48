"""The Ray-free runs: which are wanted, how one is made, and the file that holds their curves."""

import functools
import json
import sys
from itertools import count
from typing import NamedTuple

import numpy as np
import torch
from transformers.utils import logging

from benchmarks.study.arms import ARMS, CANDIDATES, CONTROL, CONTROLS, GOAL, ONE_FLAG, STUDIES
from benchmarks.study.loop import Loop
from benchmarks.study.sampling import count_correct, scores
from benchmarks.study.task import load_model
from verl_brorl.files.writing import write_atomically

FILE, STALLED = "runs.jsonl", "stalled"
MEASURES = ("pass@1", "pass@k")  # k is the task's number of samples
COLUMNS = ("steps", "rollouts", "rows", *MEASURES)


class Run(NamedTuple):
    study: str
    arm: str
    rate: float
    seed: int


class Curve(NamedTuple):
    points: list  # each with a value for each of COLUMNS

    def costs(self, price=1):
        """`price` is that of a trained row, in rollouts."""
        return np.array([rollouts + price * rows for _, rollouts, rows, *_ in self.points])

    def at(self, costs, column="pass@1", price=1):
        """Between two scorings, on the straight line."""
        return np.interp(costs, self.costs(price), [point[COLUMNS.index(column)] for point in self.points])


def load(out):
    lines = (out / FILE).read_text().splitlines() if (out / FILE).exists() else []
    return {Run(*run): Curve(points) for *run, points in map(json.loads, lines)}


def save(out, curves):
    lines = (json.dumps([*run, curves[run].points], separators=(",", ":")) + "\n" for run in sorted(curves))
    write_atomically(out / FILE, "".join(lines).encode())


def mean_curve(curves, budget, price=1):
    """Costs, and the mean pass@1 at each."""
    costs = np.arange(0, budget + 1, 100)
    return costs, np.mean([curve.at(costs, price=price) for curve in curves], axis=0)


def cost_to_reach(goal, curves, budget, price=1):
    """Where the mean of the curves first gets there, or infinity."""
    costs, means = mean_curve(curves, budget, price)
    return next(iter(costs[means >= goal]), np.inf)


def chosen_rate(curves, name, arm):
    """On the tuning seeds, the rate that reaches the goal soonest, or else the one that ends with the best pass@1.

    A candidate's follows from GRPO's. It is None while tuning runs are missing.
    """
    study = STUDIES[name]
    if factor := ARMS[arm].rate_factor:
        return (rate := chosen_rate(curves, name, CONTROL)) and float(f"{factor * rate:.3g}")

    def rank(rate):
        tuning = [curves[Run(name, arm, rate, seed)] for seed in study.tuning_seeds]
        soonest = 0 if name in ONE_FLAG else cost_to_reach(GOAL, tuning, study.budget)
        return soonest, -np.mean([curve.at(study.budget) for curve in tuning])

    return min(study.rates, key=rank) if finished(curves, tuning_runs(name, [arm])) else None


def tuning_runs(name, arms):
    study = STUDIES[name]
    return [Run(name, arm, rate, seed) for arm in arms for seed in study.tuning_seeds for rate in study.rates]


def runs_of(curves, name, arm, seeds):
    """Empty while its rate is unknown."""
    return [Run(name, arm, rate, seed) for seed in seeds] if (rate := chosen_rate(curves, name, arm)) else []


def finished(curves, wanted, cost=None):
    """Their curves, if all have got to that cost, or by default to their budget. Otherwise an empty list."""
    are_there = (run in curves and curves[run].costs()[-1] >= (cost or STUDIES[run.study].budget) for run in wanted)
    return [curves[run] for run in wanted] if all(are_there) else []


def reported(curves, name):
    """For each arm that has made all its runs, its rate and a curve for each seed."""
    wanted = {arm: runs_of(curves, name, arm, STUDIES[name].seeds) for arm in STUDIES[name].arms}
    return {arm: (each[0].rate, found) for arm, each in wanted.items() if (found := finished(curves, each))}


def label(arm):
    """Its name in a table or a plot. Only the chosen candidate is ever reported."""
    of_controls = dict(zip(CONTROLS, ("GRPO", "GRPO, small batch"), strict=True))
    return "with the flag" if arm in CANDIDATES else of_controls.get(arm, arm)


def prepare_process():
    torch.set_num_threads(1)
    logging.disable_progress_bar()


def save_stalled_model(out, task):
    """The first of the seeds from 200 on in which `grpo` gains under a point in the second half, short of the goal."""
    for seed in count(200):
        model, accuracies = load_model(out / task.name), []
        loop = Loop(task, ARMS["grpo"], model, task.passes(seed), 3e-4, seed)
        for budget in (200_000, 400_000):
            while loop.cost < budget:
                loop.step()
            accuracies.append(scores(count_correct(model, task), task)[0])
        print(f"Seed {seed}: pass@1 of {accuracies[0]}, then {accuracies[1]}", file=sys.stderr)
        if abs(accuracies[1] - accuracies[0]) < 1 and accuracies[1] < GOAL:
            task.tokenizer.save_pretrained(out / STALLED)
            model.save_pretrained(out / STALLED)
            return


@functools.cache
def _first_scores(folder, task):
    return scores(count_correct(load_model(folder), task), task)


def train(out, run, cost):
    study = STUDIES[run.study]
    model = load_model(folder := out / (STALLED if study.from_stalled else study.task.first_model))
    points = [[0, 0, 0, *_first_scores(folder, study.task)]]
    loop = Loop(study.task, ARMS[run.arm], model, study.task.passes(run.seed), run.rate, run.seed)
    only_end_counts = run.seed in study.tuning_seeds and study.task.name != "cipher" and run.study not in ONE_FLAG
    every = study.budget if only_end_counts else study.scored_every
    for mark in range(every, cost + 1, every):
        while loop.cost < mark:
            loop.step(study.budget)
        if points[-1][:3] != (spent := [loop.steps, loop.rollouts, loop.rows]):
            points.append([*spent, *scores(count_correct(model, study.task), study.task)])
    return Curve(points)
