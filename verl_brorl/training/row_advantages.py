"""Puts a batch's rows before an estimator, as one number each."""

from collections.abc import Sequence

import numpy as np
import torch
from omegaconf import DictConfig
from torch import Tensor
from verl.protocol import DataProto
from verl.trainer.ppo.v1.utils import compute_advantage_for_multi_trajectories

from verl_brorl import core
from verl_brorl.methods import ESTIMATORS, Scores
from verl_brorl.settings import ExpertSettings
from verl_brorl.training.registry import group_numbers
from verl_brorl.training.store import TrainRow


def share_weights(rows: Sequence[TrainRow], share: float) -> list[float]:
    finals = [row for row in rows if row.is_final]
    weights = core.expert_share_weights(torch.tensor([row.is_expert for row in finals]), _groups(finals), share)
    return _for_all_outputs(weights, finals, rows)


def advantages_of(rows: Sequence[TrainRow], algorithm: DictConfig, expert: ExpertSettings) -> list[float]:
    estimator = ESTIMATORS[algorithm.adv_estimator]
    if estimator.function is None:
        return _from_verl(rows, algorithm).tolist()
    # As under verl's grpo, ours count a rollout with several outputs once.
    counted = rows if estimator.is_verls else [row for row in rows if row.is_final]
    weights = torch.tensor([row.share_weight for row in counted], dtype=torch.float64)
    tokens = torch.tensor([row.loss_tokens if row.is_expert else row.policy_tokens for row in counted]).double()
    options = {str(key): value for key, value in algorithm.items()} | {"divide_by_std": expert.divide_by_std}
    is_right = torch.tensor([row.correct for row in counted])
    scores = Scores(_rewards(counted), _groups(counted), weights, tokens, options, is_right=is_right)
    advantages = estimator.function(scores)
    if not estimator.is_verls and not (advantages.shape == weights.shape and advantages.isfinite().all()):
        raise ValueError(f"algorithm.adv_estimator={algorithm.adv_estimator} must give each reward one finite number.")
    return advantages.tolist() if estimator.is_verls else _for_all_outputs(advantages, counted, rows)


def _groups(rows: Sequence[TrainRow]) -> Tensor:
    return group_numbers([row.uid for row in rows])


def _rewards(rows: Sequence[TrainRow]) -> Tensor:
    return torch.tensor([row.reward for row in rows], dtype=torch.float32)


def _for_all_outputs(values: Tensor, finals: Sequence[TrainRow], rows: Sequence[TrainRow]) -> list[float]:
    of_rollout = {row.rollout: value for row, value in zip(finals, values.tolist(), strict=True)}
    return [of_rollout[row.rollout] for row in rows]


def _from_verl(rows: Sequence[TrainRow], algorithm: DictConfig) -> Tensor:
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
