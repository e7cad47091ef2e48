"""The Ray-free runs: which are wanted, how one is made, and the file that holds their curves."""

import copy
import functools
import json
from typing import NamedTuple

import numpy as np
import torch
from transformers.utils import logging

from benchmarks.study.arms import ARMS, GOAL, SEEDS, STUDIES, TUNING_SEEDS
from benchmarks.study.loop import Loop
from benchmarks.study.sampling import count_correct, scores
from benchmarks.study.task import load_model
from verl_brorl.output_files import write_whole

FILE = "runs.jsonl"
COLUMNS = ("steps", "rollouts", "rows", "pass@1", "pass@64")


class Run(NamedTuple):
    study: str
    arm: str
    rate: float
    seed: int


class Curve(NamedTuple):
    points: list  # each with a value for each of COLUMNS

    @property
    def costs(self):
        return np.array([rollouts + rows for _, rollouts, rows, *_ in self.points])

    def at(self, costs, column="pass@1"):
        """Between two scorings, on the straight line."""
        return np.interp(costs, self.costs, [point[COLUMNS.index(column)] for point in self.points])


def load(out):
    lines = (out / FILE).read_text().splitlines() if (out / FILE).exists() else []
    return {Run(*run): Curve(points) for *run, points in map(json.loads, lines)}


def save(out, curves):
    lines = (json.dumps([*run, curves[run].points], separators=(",", ":")) + "\n" for run in sorted(curves))
    write_whole(out / FILE, "".join(lines).encode())


def cost_to_reach_goal(curves, budget):
    """Where the mean of the curves first gets there, or infinity."""
    costs = np.arange(0, budget + 1, 100)
    reached = costs[np.mean([curve.at(costs) for curve in curves], axis=0) >= GOAL]
    return reached[0] if len(reached) else np.inf


def chosen_rate(curves, name, arm):
    """On the tuning seeds, the rate that reaches the goal soonest, or else the one that ends with the best pass@1."""
    study = STUDIES[name]

    def rank(rate):
        tuning = [curves[Run(name, arm, rate, seed)] for seed in TUNING_SEEDS]
        return cost_to_reach_goal(tuning, study.budget), -np.mean([curve.at(study.budget) for curve in tuning])

    return min(study.rates, key=rank)


def tuning_runs(name):
    study = STUDIES[name]
    return [Run(name, arm, rate, seed) for seed in TUNING_SEEDS for arm in study.arms for rate in study.rates]


def reported_runs(curves, name):
    return [Run(name, arm, chosen_rate(curves, name, arm), seed) for seed in SEEDS for arm in STUDIES[name].arms]


def prepare_process():
    torch.set_num_threads(1)
    logging.disable_progress_bar()


@functools.cache
def _first_model(out, name, seed):
    study = STUDIES[name]
    model = load_model(out / study.task.name)
    if study.after:
        arm, rate, budget = study.after
        loop = Loop(study.task, ARMS[arm], model, study.task.passes(seed), rate, [seed, 0])
        while loop.cost < budget:
            loop.step(budget)
    return model


def train(out, run):
    study, model = STUDIES[run.study], copy.deepcopy(_first_model(out, run.study, run.seed))
    points = [[0, 0, 0, *scores(count_correct(model, study.task)).values()]]
    loop = Loop(study.task, ARMS[run.arm], model, study.task.passes(run.seed), run.rate, run.seed)
    for mark in range(study.scored_every, study.budget + 1, study.scored_every):
        while loop.cost < mark:
            loop.step(study.budget)
        if points[-1][:3] != (spent := [loop.steps, loop.rollouts, loop.rows]):
            points.append([*spent, *scores(count_correct(model, study.task)).values()])
    return run, Curve(points)
