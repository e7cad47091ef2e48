"""The actor's loss on hand-made micro-batches, with verl's real config classes and policy losses."""

import dataclasses

import numpy as np
import pytest
import torch
from verl.trainer.ppo.core_algos import POLICY_LOSS_REGISTRY
from verl.utils import tensordict_utils as tu
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.utils.losses import ppo_loss

from verl_brorl.config.derived import ROW_SEPARABLE_LOSSES
from verl_brorl.methods import EXPERT_LOSSES, minibatches
from verl_brorl.rows import TrainRow
from verl_brorl.training.ranks import loss as fields
from verl_brorl.training.ranks.loss import ActorLoss

LENGTHS, ADVANTAGES, PROMPT = [3, 5, 2, 4, 6, 1], [0.9, -0.5, 0.0, 0.2, -0.1, 0.4], 2
AGGREGATIONS = ["token-mean", "seq-mean-token-mean", "seq-mean-token-sum", "seq-mean-token-sum-norm", "token-sum"]
GRID = 2000
MIS = EXPERT_LOSSES["mis"]


@pytest.fixture(scope="module")
def actor_config(compose):
    settings = ("actor_rollout_ref.actor.entropy_coeff=0.3", "actor_rollout_ref.actor.kl_loss_coef=0.7")
    bases = {
        engine: omega_conf_to_dataclass(compose(f"+recipe={recipe}", *settings).actor_rollout_ref.actor)
        for engine, recipe in (("fsdp", "brorl"), ("megatron", "[brorl,megatron]"))
    }

    def config(loss_mode, aggregation="token-mean", engine="fsdp"):
        base = bases[engine]
        policy_loss = dataclasses.replace(base.policy_loss, loss_mode=loss_mode, dro_beta=0.1)
        return dataclasses.replace(base, policy_loss=policy_loss, loss_agg_mode=aggregation, loss_scale_factor=7)

    return config


def jagged(tensors):
    return torch.nested.as_nested_tensor(list(tensors), layout=torch.jagged)


class Batch:
    def __init__(self, experts=(), dtype=torch.float32):
        generator = torch.Generator().manual_seed(0)
        self.experts = experts
        self.leaves = (-torch.rand(2, len(LENGTHS), PROMPT + max(LENGTHS), generator=generator)).to(dtype)
        self.old, self.ref = (
            self.leaves[0].float() + 0.3 * torch.randn(self.leaves[0].shape, generator=generator) for _ in "ab"
        )
        self.leaves.requires_grad_()

    def run(self, loss_function, rows, **row_fields):
        """The loss of a micro-batch of these rows, its metrics, and its gradient on log-probabilities and entropy."""

        def response(values):
            return jagged(values[row, PROMPT - 1 : PROMPT - 1 + LENGTHS[row]] for row in rows)

        ones = torch.ones_like(self.old)
        own = ones * torch.tensor([[row not in self.experts] for row in range(len(LENGTHS))])
        tensors = {
            "prompts": jagged(torch.ones(PROMPT) for _ in rows),
            "responses": response(ones),
            "input_ids": jagged(torch.ones(PROMPT + LENGTHS[row]) for row in rows),
            "response_mask": response(own.long()),
            "loss_mask": response(ones.long()),
            "old_log_probs": response(self.old),
            "ref_log_prob": response(self.ref),
            "advantages": response(ones * torch.tensor(ADVANTAGES)[:, None]),
        } | {name: torch.tensor(values) for name, values in row_fields.items()}
        if self.experts:
            tensors[fields.IS_EXPERT] = torch.tensor([row in self.experts for row in rows])
            tensors[fields.HAS_TEACHER] = torch.zeros(len(rows), dtype=torch.bool)
        # A subsample's own count of tokens is wrong, and the loss must not use it.
        tokens = 1 if row_fields else sum(LENGTHS)
        data = tu.get_tensordict(tensors, {"dp_size": 1, "batch_num_tokens": tokens, "global_batch_size": len(LENGTHS)})
        output = {
            name: jagged(values[row, : PROMPT + LENGTHS[row]] for row in rows)
            for name, values in zip(("log_probs", "entropy"), self.leaves, strict=True)
        }
        loss, metrics = loss_function(model_output=output, data=data)
        return loss, metrics, torch.autograd.grad(loss, self.leaves)[0]


class FixedDraw:
    """A generator whose one uniform number is given."""

    def __init__(self, number):
        self.random, self.permutation = lambda: number, np.arange


@pytest.fixture(scope="module")
def subsets():
    """The draw depends on one uniform number, so a fine grid over it gives each subset's probability."""
    subsets = {}
    for point in range(GRID):
        rows = [TrainRow("a", n, 0, PROMPT, size, size, 2, 1, 0, 0) for n, size in enumerate(LENGTHS)]
        parts = minibatches.subsample(rows, ADVANTAGES, 0.5, 1, 1, FixedDraw((point + 0.5) / GRID))
        minibatches.assign_denominators(parts, rows, evenly=True)
        subsets.setdefault(tuple(row.position[0] for row in parts[0]), []).append(parts[0])
    return subsets


@pytest.mark.parametrize(
    ("loss_mode", "aggregation"),
    [(mode, "token-mean") for mode in ROW_SEPARABLE_LOSSES] + [("vanilla", mode) for mode in AGGREGATIONS[1:]],
)
def test_the_mean_of_the_subsampled_gradient_is_stock_verls_full_one(actor_config, subsets, loss_mode, aggregation):
    config, batch = actor_config(loss_mode, aggregation), Batch()
    _, _, full = batch.run(lambda **inputs: ppo_loss(config, **inputs), range(len(LENGTHS)))
    mean = 0
    for numbers, draws in subsets.items():
        weights, denominators = zip(*((row.weight, row.token_denominator) for row in draws[0]), strict=True)
        row_fields = {fields.ROW_WEIGHT: weights, fields.TOKEN_DENOMINATOR: denominators}
        mean = mean + batch.run(ActorLoss(config, 0.5, MIS), numbers, **row_fields)[2] * len(draws) / GRID
    assert {len(numbers) for numbers in subsets} == {3}
    assert (mean - full).norm() < 5e-3 * full.norm()


@pytest.mark.parametrize(
    ("loss_mode", "aggregation"),
    [(mode, "token-mean") for mode in ROW_SEPARABLE_LOSSES] + [("vanilla", mode) for mode in AGGREGATIONS[1:]],
)
def test_the_mean_of_the_subsampled_loss_metrics_is_the_full_batchs(actor_config, subsets, loss_mode, aggregation):
    loss, batch = ActorLoss(actor_config(loss_mode, aggregation), 0.5, MIS), Batch(experts=(3,))

    def values(numbers, **row_fields):
        value, metrics, _ = batch.run(loss, numbers, **row_fields)
        names = ("actor/pg_loss", "actor/entropy_loss", "kl_loss", "expert/loss")
        return np.array([value.item(), *(metrics[name].aggregate() for name in names)])

    mean = 0
    for numbers, draws in subsets.items():
        weights, denominators = zip(*((row.weight, row.token_denominator) for row in draws[0]), strict=True)
        mean += values(numbers, **{fields.ROW_WEIGHT: weights, fields.TOKEN_DENOMINATOR: denominators}) * len(draws)
    full = values(range(len(LENGTHS)))
    assert mean / GRID == pytest.approx(full, abs=2e-3 * abs(full).max())


@pytest.mark.parametrize("loss_mode", sorted(set(POLICY_LOSS_REGISTRY) - {"bypass_mode"}))
def test_expert_tokens_use_mis_under_any_loss_and_in_any_micro_batch(actor_config, loss_mode):
    batch, loss = Batch(experts=(0,)), ActorLoss(actor_config(loss_mode), 0.5, MIS)
    results = [batch.run(loss, rows) for rows in ([0], [1, 2], [0, 1, 2])]
    assert all(value.isfinite() and gradient.isfinite().all() for value, _, gradient in results)
    assert results[0][1].keys() == results[1][1].keys() == results[2][1].keys()
    p, p_old = batch.leaves[0, 0, 1:4].detach().exp(), batch.old[0, 1:4].exp()
    denominator = {"sapo": 3 * 6, "geo_mean": 3 * 3}.get(loss_mode, sum(LENGTHS))
    log_prob_gradient, entropy_gradient = results[2][2][:, 0, 1:4]
    torch.testing.assert_close(log_prob_gradient, -0.9 * (1 - p).sqrt() * 4 * p / (3 * p_old + 1) / denominator)
    assert not entropy_gradient.any()


@pytest.mark.parametrize(
    ("ratio", "formula"),
    [
        ("old_policy", lambda p, p_old: p / p_old),
        ("teacher", lambda p, p_old: 2 * p / (p_old + 1)),
        ("oracle", lambda p, p_old: p),
        ("luffy", lambda p, p_old: p / (p + 0.1)),
    ],
)
def test_ablations_of_the_ratio(actor_config, ratio, formula):
    batch = Batch(experts=(0,))
    value, _, _ = batch.run(ActorLoss(actor_config("mis", engine="megatron"), 0.0, EXPERT_LOSSES[ratio]), [0])
    torch.testing.assert_close(value, -0.9 * formula(batch.leaves[0, 0, 1:4].exp(), batch.old[0, 1:4].exp()).sum() / 21)


def test_bf16_at_probabilities_of_0_and_1_and_the_unlikely_share(actor_config):
    batch = Batch(experts=(0,), dtype=torch.bfloat16)
    with torch.no_grad():
        batch.leaves[0, :2, 1:4] = batch.old[:2, 1:4] = torch.tensor([0.0, -1e4, -7.5])
    value, metrics, gradient = batch.run(ActorLoss(actor_config("mis"), 0.5, MIS), [0, 1])
    assert value.isfinite()
    assert gradient.isfinite().all()
    reduced = {f"actor/{name}": metric.aggregate() for name, metric in metrics.items() if name.startswith("expert")}
    fields.average_expert_metrics(reduced)
    assert reduced["brorl/expert/unlikely_share"] == pytest.approx(2 / 3)
