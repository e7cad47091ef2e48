import itertools

import numpy as np
import pytest
import torch

from verl_brorl.core.mass_balance import expected_unsampled_square, mass_balance


def random_case(seed):
    rng = np.random.default_rng(seed)
    size, draws = rng.integers(2, 200), rng.integers(1, 100)
    logits = torch.tensor(rng.normal(size=size) * rng.uniform(0.1, 3), requires_grad=True)
    p = logits.detach().softmax(0).numpy()
    correct = rng.permutation(size) < rng.integers(1, size)
    rewards = {"reward_correct": rng.uniform(0, 2), "reward_wrong": -rng.uniform(0, 2) * rng.integers(2)}
    return logits, p, correct, rng.multinomial(draws, p) > 0, draws, rewards


def test_agrees_with_a_small_finite_step():
    eta = 1e-3
    for seed in range(300):
        logits, p, correct, sampled, draws, rewards = random_case(seed)
        reward = torch.tensor(np.where(correct, rewards["reward_correct"], rewards["reward_wrong"]) * sampled)
        (-(reward * logits.softmax(0)).sum() / draws).backward()
        forward, backward = ((logits - size * logits.grad).softmax(0)[correct].sum().item() for size in (eta, -eta))
        predicted = eta / draws * sum(mass_balance(p, correct, sampled, **rewards))
        assert (forward - backward) / 2 == pytest.approx(predicted, rel=1e-6, abs=1e-15)


def test_only_the_coupling_can_be_negative():
    cases = map(random_case, range(300))
    terms = np.array([mass_balance(p, correct, sampled, **rewards) for _, p, correct, sampled, _, rewards in cases])
    assert (terms[:, :2] >= 0).all()
    assert terms[:, 2].min() < 0 < terms[:, 2].max()


def test_each_term_vanishes_with_its_tokens():
    p, correct = np.array([0.1, 0.2, 0.3, 0.4]), np.array([True, True, False, False])
    for sampled, vanishing in [
        (~correct, "sampled_correct"),
        (correct, "sampled_wrong"),
        (p > 0, "unsampled_coupling"),
    ]:
        assert [name for name, term in mass_balance(p, correct, sampled)._asdict().items() if term == 0] == [vanishing]


def test_refuses_rewards_of_the_wrong_sign():
    with pytest.raises(ValueError, match="reward_wrong <= 0"):
        mass_balance(np.ones(1), np.ones(1, bool), np.ones(1, bool), reward_wrong=0.5)


def test_expected_unsampled_square_agrees_with_listing_every_draw():
    p, expected = np.array([0.1, 0.3, 0.6]), np.zeros(3)
    for draw in itertools.product(range(3), repeat=4):
        expected += p[list(draw)].prod() * p**2 * ~np.isin(range(3), draw)
    assert expected_unsampled_square(p, 4) == pytest.approx(expected)
