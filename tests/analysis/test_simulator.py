from dataclasses import replace

import numpy as np
import pytest
import torch

from verl_brorl.analysis.simulator import SimulationOptions, simulate
from verl_brorl.core.mass_balance import mass_balance

SMALL = SimulationOptions(rollouts=[8], vocabulary=200, correct=10, steps=30, lr=0.01, weight_decay=0.1, seed=3)


def test_follows_autograd_on_the_loss_as_written():
    rng = np.random.default_rng(SMALL.seed)
    logits = torch.tensor([5.0] + [3.0] * 9 + [0.0] * 190, dtype=torch.float64, requires_grad=True)
    optimiser = torch.optim.AdamW([logits], lr=0.01, weight_decay=0.1)
    start, terms = logits.detach().softmax(0), []
    for _ in range(SMALL.steps):
        p = logits.softmax(0)
        draws = rng.choice(200, 8, p=p.detach().numpy())
        rewards = np.where(draws < 10, 1.0, -1.0)
        centred = {"reward_correct": 1 - rewards.mean(), "reward_wrong": -1 - rewards.mean()}
        terms.append(mass_balance(p.detach().numpy(), np.arange(200) < 10, np.isin(range(200), draws), **centred))
        optimiser.zero_grad()
        (-(torch.tensor(rewards - rewards.mean()) * p[draws]).mean()).backward()
        optimiser.step()
    change = (logits.detach().softmax(0) - start)[:10].numpy()

    summary = simulate(SMALL)[0].summary()
    assert summary["correct_mass"] - summary["initial_correct_mass"] == pytest.approx(change.sum())
    assert 0 < summary["improved_share"] == np.mean(change > 0) < 1
    assert summary["worst_drop"] == pytest.approx(-change.min())
    assert summary["unsampled_coupling"] == pytest.approx(np.mean([term.unsampled_coupling for term in terms]))


def test_a_billion_draws_leave_nothing_unsampled_and_improve_every_correct_token():
    few, many = (run.summary() for run in simulate(replace(SMALL, rollouts=[2, 10**9], correct=1, weight_decay=0)))
    assert few["unsampled_share"] > 0.1
    assert (many["unsampled_share"], many["unsampled_coupling"], many["improved_share"]) == (0, 0, 1)


def test_a_result_depends_on_the_seed_and_not_on_the_other_values_of_n():
    alone = simulate(SMALL)[0].summary()
    assert simulate(replace(SMALL, rollouts=[4, 8]))[1].summary() == alone
    assert simulate(replace(SMALL, seed=4))[0].summary() != alone
