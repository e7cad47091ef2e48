"""One advantage a row, from rewards and lengths alone. verl's estimators run as they are, on rows of one token."""

from collections.abc import Sequence

import numpy as np
import torch
from omegaconf import DictConfig
from torch import Tensor
from verl.protocol import DataProto
from verl.trainer.ppo.v1.utils import compute_advantage_for_multi_trajectories

from verl_brorl import core
from verl_brorl.config import OUR_ESTIMATORS, ExpertSettings
from verl_brorl.training.registry import group_numbers
from verl_brorl.training.store import TrainRow

_WHITENING_EPSILON = 1e-8  # verl's, under the square root


def assign_share_weights(rows: Sequence[TrainRow], share: float) -> None:
    finals = [row for row in rows if row.is_final]
    weights = core.expert_share_weights(torch.tensor([row.is_expert for row in finals]), _groups(finals), share)
    for row, weight in zip(rows, _to_all_outputs(weights, finals, rows).tolist(), strict=True):
        row.share_weight = weight


def assign_advantages(rows: Sequence[TrainRow], algorithm: DictConfig, expert: ExpertSettings) -> None:
    if algorithm.adv_estimator in OUR_ESTIMATORS:
        # As under verl's grpo, a rollout with several outputs counts once.
        finals = [row for row in rows if row.is_final]
        advantages = _to_all_outputs(_ours(finals, algorithm.adv_estimator, expert), finals, rows)
    elif algorithm.adv_estimator in ("opo", "reinforce_plus_plus_baseline"):
        advantages = _length_aware(rows, algorithm.adv_estimator)
    else:
        advantages = _verls(rows, algorithm)
    for row, advantage in zip(rows, advantages.tolist(), strict=True):
        row.advantage = advantage


def _groups(rows: Sequence[TrainRow]) -> Tensor:
    return group_numbers([row.uid for row in rows])


def _rewards(rows: Sequence[TrainRow]) -> Tensor:
    return torch.tensor([row.reward for row in rows], dtype=torch.float32)


def _to_all_outputs(values: Tensor, finals: Sequence[TrainRow], rows: Sequence[TrainRow]) -> Tensor:
    index_of_rollout = {row.key.rpartition("_")[0]: index for index, row in enumerate(finals)}
    return values[[index_of_rollout[row.key.rpartition("_")[0]] for row in rows]]


def _ours(rows: Sequence[TrainRow], estimator: str, expert: ExpertSettings) -> Tensor:
    groups, weights = _groups(rows), torch.tensor([row.share_weight for row in rows], dtype=torch.float64)
    centered = core.centered_rewards(_rewards(rows), groups, weights)
    if estimator == "brorl":
        return core.batch_normalized(centered, weights)
    if expert.divide_by_std:
        return centered / (core.group_std(centered, groups, weights) + core.advantages.EPSILON)
    return centered


def _length_aware(rows: Sequence[TrainRow], estimator: str) -> Tensor:
    """verl's two estimators that weigh a row by its tokens, which rows of one token cannot show them."""
    groups, rewards = _groups(rows), _rewards(rows)
    tokens = torch.tensor([row.loss_tokens if row.is_expert else row.policy_tokens for row in rows]).double()
    centered = core.centered_rewards(rewards, groups, tokens if estimator == "opo" else torch.ones_like(tokens))
    # verl gives a group of one row a baseline of 0.
    centered = torch.where(torch.bincount(groups)[groups] > 1, centered.nan_to_num(), rewards)
    if estimator == "opo":
        return centered
    one_group = torch.zeros_like(groups)
    centered = core.centered_rewards(centered, one_group, tokens)
    return centered / (core.group_std(centered, one_group, tokens).square() + _WHITENING_EPSILON).sqrt()


def _verls(rows: Sequence[TrainRow], algorithm: DictConfig) -> Tensor:
    data = DataProto.from_dict(
        tensors={"token_level_rewards": _rewards(rows)[:, None], "response_mask": torch.ones(len(rows), 1)},
        non_tensors={"uid": np.array([row.uid for row in rows], dtype=object)},
    )
    data = compute_advantage_for_multi_trajectories(
        data,
        batch_keys=[row.key for row in rows],
        adv_estimator=algorithm.adv_estimator,
        norm_adv_by_std_in_grpo=algorithm.norm_adv_by_std_in_grpo,
        config=algorithm,
    )
    return data.batch["advantages"][:, 0]
