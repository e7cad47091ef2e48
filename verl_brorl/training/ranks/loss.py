"""The actor's loss: verl's own on the policy's tokens, plus the experts' term, with each row's gradient weighted.

It sees one micro-batch, the same on FSDP and Megatron, and returns the same metrics for every one.
"""

from dataclasses import dataclass
from typing import Any

import torch
from omegaconf import DictConfig
from tensordict import TensorDict
from torch import Tensor
from verl.trainer.ppo.core_algos import agg_loss, get_policy_loss_fn, kl_penalty
from verl.utils import tensordict_utils as tu
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.metric import Metric
from verl.workers.utils.losses import ppo_loss
from verl.workers.utils.padding import no_padding_2_padding

from verl_brorl import core
from verl_brorl.config.derived import configured_estimator, expert_loss_name
from verl_brorl.config.settings import Settings
from verl_brorl.core.losses import estimated_teacher_log_prob
from verl_brorl.methods import EXPERT_LOSSES, ExpertLoss, ExpertTokens

# Fields with one number a row, which `inputs` adds.
IS_EXPERT, HAS_TEACHER, ROW_WEIGHT, TOKEN_DENOMINATOR = "is_expert", "has_teacher", "row_weight", "token_denominator"
# Below this probability, MIS gives a token under 1% of the gradient that it gives at best.
UNLIKELY_PROBABILITY = 1e-3
EXPERT_SUMS = ("tokens", "ratio", "exploration_weight", "unlikely_share")


@dataclass
class ActorLoss:
    config: Any  # verl's ActorConfig
    gamma: float  # 0 leaves the exploration weight out
    expert_loss: ExpertLoss

    def __call__(
        self, model_output: dict[str, Tensor], data: TensorDict, dp_group: Any = None
    ) -> tuple[Tensor, dict[str, Any]]:
        """Returns a micro-batch's loss and metrics: verl's PPO loss with row weights, plus the experts' term."""
        if ROW_WEIGHT in data:
            # Weights in the advantages would miss the KL and entropy terms.
            weights = data[ROW_WEIGHT].repeat_interleave(data["input_ids"].offsets().diff())
            names = model_output.keys() & {"log_probs", "entropy"}
            model_output = {name: core.scale_gradient(model_output[name].values(), weights) for name in names}
            tu.assign_non_tensor(data, batch_num_tokens=data[TOKEN_DENOMINATOR].max().item() or 1)
        loss, metrics = ppo_loss(self.config, model_output, data, dp_group)
        if ROW_WEIGHT in data:
            value, terms = self._weighted_loss_values(model_output, data)
            loss, metrics = _with_value(loss, value), metrics | {name: Metric("sum", terms[name]) for name in terms}
        if IS_EXPERT not in data:
            return loss, metrics
        expert_loss, sums = loss.new_zeros(()), [0.0] * len(EXPERT_SUMS)
        if data[IS_EXPERT].any():
            expert_loss, sums = self._expert_term(no_padding_2_padding(model_output["log_probs"], data), data)
        values = {"loss": expert_loss.item(), **dict(zip(EXPERT_SUMS, sums, strict=True))}
        return loss + expert_loss, metrics | {f"expert/{name}": Metric("sum", value) for name, value in values.items()}

    @torch.no_grad()
    def _weighted_loss_values(
        self, model_output: dict[str, Tensor], data: TensorDict
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns the row-weighted values of verl's loss and of its terms, for the logs.

        The weights otherwise act on the gradient alone.
        """
        config, weights, mask = self.config, data[ROW_WEIGHT][:, None], _padded_field(data, "response_mask").bool()
        log_prob = no_padding_2_padding(model_output["log_probs"], data)
        correction = (
            _padded_field(data, "rollout_is_weights") if "rollout_is_weights" in data else torch.ones_like(mask)
        )

        def total(values: Tensor) -> Tensor:
            return agg_loss(values * weights, mask, config.loss_agg_mode, **config.global_batch_info)

        value, _ = get_policy_loss_fn(config.policy_loss.loss_mode)(
            old_log_prob=_padded_field(data, "old_log_probs"),
            log_prob=log_prob,
            advantages=_padded_field(data, "advantages"),
            response_mask=mask,
            loss_agg_mode=config.loss_agg_mode,
            config=config,
            rollout_is_weights=correction * weights,
        )
        terms = {"actor/pg_loss": value}
        if "entropy" in model_output:
            terms["actor/entropy_loss"] = total(no_padding_2_padding(model_output["entropy"], data))
            value = value - config.entropy_coeff * terms["actor/entropy_loss"]
        if config.use_kl_loss:
            terms["kl_loss"] = total(kl_penalty(log_prob, _padded_field(data, "ref_log_prob"), config.kl_loss_type))
            value = value + config.kl_loss_coef * terms["kl_loss"]
        return value, terms

    def _expert_term(self, log_prob: Tensor, data: TensorDict) -> tuple[Tensor, list[float]]:
        """Returns the loss on the expert traces' tokens, and the sums over them that `EXPERT_SUMS` names."""
        mask = _padded_field(data, "loss_mask").bool() & data[IS_EXPERT][:, None]
        old_log_prob = _padded_field(data, "old_log_probs")
        teacher_log_prob = estimated_teacher_log_prob(old_log_prob)
        if data[HAS_TEACHER].any():
            teacher_log_prob = torch.where(
                data[HAS_TEACHER][:, None], _padded_field(data, "rollout_log_probs"), teacher_log_prob
            )
        tokens = ExpertTokens(log_prob, old_log_prob, teacher_log_prob, _padded_field(data, "advantages"), self.gamma)
        losses = self.expert_loss.loss(tokens)
        loss = self._aggregate(losses, mask)
        if ROW_WEIGHT in data:
            loss = _with_value(loss, self._aggregate(losses.detach() * data[ROW_WEIGHT][:, None], mask))
        with torch.no_grad():
            ratio, weight = self.expert_loss.ratio(tokens), core.exploration_weight(log_prob, self.gamma)
            statistics = (mask, ratio, weight, log_prob.float().exp() < UNLIKELY_PROBABILITY)
        return loss, torch.stack([(values * mask).sum().float() for values in statistics]).tolist()

    def _aggregate(self, losses: Tensor, mask: Tensor) -> Tensor:
        """Reduces per-token losses to a scalar, as the policy loss does. Two of verl's ignore `loss_agg_mode`."""
        loss_mode = self.config.policy_loss.loss_mode
        if loss_mode == "geo_mean":
            return agg_loss(losses, mask, "seq-mean-token-mean", global_batch_size=len(losses))
        mode = "seq-mean-token-mean" if loss_mode == "sapo" else self.config.loss_agg_mode
        return agg_loss(losses, mask, mode, **self.config.global_batch_info)


def build_actor_loss(config: DictConfig, settings: Settings) -> ActorLoss:
    """Builds the actor's loss function, with the configured expert loss and exploration weight."""
    expert_loss = EXPERT_LOSSES[expert_loss_name(config, settings)]
    explores = configured_estimator(config).explores and expert_loss.reads_gamma
    actor = omega_conf_to_dataclass(config.actor_rollout_ref.actor)
    return ActorLoss(actor, settings.expert.gamma if explores else 0.0, expert_loss)


def _padded_field(data: TensorDict, name: str) -> Tensor:
    """Returns a jagged field of the batch as a tensor padded with zeros."""
    return data[name].to_padded_tensor(0)


def _with_value(loss: Tensor, value: Tensor) -> Tensor:
    """Returns a tensor that equals `value` and has the gradient of `loss`."""
    return loss - loss.detach() + value


def average_expert_metrics(metrics: dict[str, Any]) -> None:
    """Replaces the sums that the loss reported in `metrics` with means over expert tokens, under brorl/expert/."""
    if "actor/expert/loss" in metrics:
        metrics["brorl/expert/loss"] = metrics.pop("actor/expert/loss")
        tokens, *sums = (metrics.pop(f"actor/expert/{name}") for name in EXPERT_SUMS)
        if tokens:
            metrics |= {
                f"brorl/expert/{name}": total / tokens for name, total in zip(EXPERT_SUMS[1:], sums, strict=True)
            }
