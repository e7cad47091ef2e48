"""The Ray-free runs: which are wanted, how one is made, and the file that holds their curves."""

import json
import sys
from itertools import count
from typing import NamedTuple

import numpy as np
import torch
from transformers.utils import logging

from benchmarks.study.arms import ARMS, GOAL, SEEDS, STUDIES, TUNING_SEEDS
from benchmarks.study.loop import Loop
from benchmarks.study.sampling import count_correct, scores
from benchmarks.study.task import load_model
from verl_brorl.files.writing import write_whole

FILE, STALLED = "runs.jsonl", "stalled"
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


def save_stalled_model(out, task):
    """The first of the seeds from 200 on in which `grpo` gains under a point in the second half, short of the goal."""
    for seed in count(200):
        model, accuracies = load_model(out / task.name), []
        loop = Loop(task, ARMS["grpo"], model, task.passes(seed), 3e-4, seed)
        for budget in (200_000, 400_000):
            while loop.cost < budget:
                loop.step()
            accuracies.append(scores(count_correct(model, task))["pass@1"])
        print(f"Seed {seed}: pass@1 of {accuracies[0]}, then {accuracies[1]}", file=sys.stderr)
        if abs(accuracies[1] - accuracies[0]) < 1 and accuracies[1] < GOAL:
            task.tokenizer.save_pretrained(out / STALLED)
            model.save_pretrained(out / STALLED)
            return


def train(out, run):
    study = STUDIES[run.study]
    model = load_model(out / (STALLED if study.from_stalled else study.task.name))
    points = [[0, 0, 0, *scores(count_correct(model, study.task)).values()]]
    loop = Loop(study.task, ARMS[run.arm], model, study.task.passes(run.seed), run.rate, run.seed)
    for mark in range(study.scored_every, study.budget + 1, study.scored_every):
        while loop.cost < mark:
            loop.step(study.budget)
        if points[-1][:3] != (spent := [loop.steps, loop.rollouts, loop.rows]):
            points.append([*spent, *scores(count_correct(model, study.task)).values()])
    return run, Curve(points)
