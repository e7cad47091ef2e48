"""Where experts lower pass@1 on multiplication: the scores by the number's length, with every arm at the same rate."""

import numpy as np
import torch

from benchmarks.study import runs
from benchmarks.study.arms import ARMS, STUDIES
from benchmarks.study.loop import Loop
from benchmarks.study.multiplication import MULTIPLICATION as TASK
from benchmarks.study.sampling import count_correct
from benchmarks.study.summary import PUBLISHED
from benchmarks.study.task import load_model

RATE, SEEDS = 1e-4, (103, 104, 105)
_DIGITS = np.array([len(problem.trace) // 3 for problem in TASK.held_out])


def _trained(arm, seed):
    loop = Loop(TASK, ARMS[arm], load_model(PUBLISHED / TASK.name), TASK.passes(seed), RATE, seed)
    while loop.cost < STUDIES[TASK.name].budget:
        loop.step()
    return loop.model


@torch.no_grad()
def _figures(model):
    """pass@1 for each length, and the mean loss a token on the traces of each length."""
    right = np.array(count_correct(model, TASK)) / TASK.samples
    rows = [(TASK.prompt_ids(each), (), TASK.trace_ids(each)) for each in TASK.held_out]
    responses = TASK.responses(rows)
    losses, digits = -responses.log_probs(model)[0], responses.spread(_DIGITS.tolist())
    lengths = np.unique(_DIGITS)
    return [100 * right[n == _DIGITS].mean() for n in lengths], [losses[digits == n].mean().item() for n in lengths]


def _print(name, models):
    right, losses = np.mean(list(map(_figures, models)), axis=0)
    print(name, *(f"{each:.1f}" for each in right), *(f"{each:.3f}" for each in losses), sep=" | ")


if __name__ == "__main__":
    runs.prepare_process()
    print("arm", *(f"{figure}, {n} digits" for figure in ("pass@1", "loss") for n in np.unique(_DIGITS)), sep=" | ")
    _print("the start", [load_model(PUBLISHED / TASK.name)])
    for name in ("adaptive", "adaptive_experts", "adaptive_mis"):
        _print(f"`{name}`", [_trained(name, seed) for seed in SEEDS])
