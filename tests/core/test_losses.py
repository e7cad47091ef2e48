import json
from itertools import product
from pathlib import Path

import pytest
import torch

from verl_brorl import core

CASES = json.loads((Path(__file__).parents[1] / "cases/rl_plus_gradient.json").read_text())["cases"]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_loss_and_gradient_match_the_authors(case, dtype):
    rewards = torch.tensor(case["rewards"], dtype=dtype)
    advantages = core.centered_rewards(rewards, torch.zeros(len(rewards), dtype=torch.long), torch.ones_like(rewards))
    log_probs = [torch.tensor(row, dtype=dtype, requires_grad=True) for row in case["log_probs"]]
    total = 0
    for row, old, advantage, is_expert in zip(
        log_probs, case["old_log_probs"], advantages, case["is_expert"], strict=True
    ):
        token_loss = core.expert_token_loss if is_expert else core.own_token_loss
        total = total + token_loss(row, torch.tensor(old, dtype=dtype), advantage).double().sum()
    total.backward()
    assert total.item() == pytest.approx(case["token_sum_loss"], abs=1e-6)
    for row, expected in zip(log_probs, case["gradient"], strict=True):
        assert row.grad.tolist() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("seed", range(5))
def test_gradients_follow_their_closed_forms(seed):
    p, p_old, p_ext, advantage = torch.rand(4, 100, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    log_p, gamma = p.log().requires_grad_(), seed / 2
    loss = core.expert_token_loss(log_p, p_old.log(), advantage, gamma=gamma, teacher_log_prob=p_ext.log())
    expected = -advantage * (1 - p) ** gamma * 2 * p / (p_old + p_ext)
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(torch.autograd.grad(loss.sum(), log_p)[0], expected)
    torch.testing.assert_close(torch.autograd.grad(core.luffy_ratio(log_p).sum(), log_p)[0], 0.1 * p / (p + 0.1) ** 2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("gamma", [0, 0.5])
def test_everything_is_finite_at_the_extremes(dtype, gamma):
    extremes = [-torch.inf, -1e4, -100.0, -1e-8, 0.0, 1e-3]
    log_prob, old, teacher = torch.tensor(list(product(extremes, repeat=3)), dtype=dtype).T
    log_prob = log_prob.clone().requires_grad_()
    advantages = torch.ones_like(old)
    losses = [
        core.expert_token_loss(log_prob, old, advantages, gamma=gamma),
        core.expert_token_loss(log_prob, old, advantages, gamma=gamma, teacher_log_prob=teacher),
        core.own_token_loss(log_prob, old, advantages),
        core.luffy_ratio(log_prob),
        core.scale_gradient(log_prob, advantages),
    ]
    for loss in losses:
        assert loss.isfinite().all()
        # float16 cannot hold a ratio of e^20; verl scales its gradients and skips such a step.
        assert dtype == torch.float16 or torch.autograd.grad(loss.sum(), log_prob)[0].isfinite().all()


def test_scale_gradient_keeps_the_values():
    values, weights = torch.tensor([-1.5, -0.1], requires_grad=True), torch.tensor([3.0, 0.5])
    scaled = core.scale_gradient(values, weights)
    assert torch.equal(scaled, values)
    assert torch.equal(torch.autograd.grad(scaled.square().sum(), values)[0], 2 * values * weights)
