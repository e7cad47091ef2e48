"""From scored trajectories to the rows that are stored. A trajectory without a sound reward is lost, never scored 0."""

import math
from typing import Any

import torch
from omegaconf import DictConfig

from verl_brorl.config import Settings, filter_metric, stock_path_cause
from verl_brorl.errors import UsageError
from verl_brorl.rewards.length import length_term
from verl_brorl.rollout.experts import is_correct
from verl_brorl.rollout.jobs import Job
from verl_brorl.rollout.scorer import Fault, Reward
from verl_brorl.rollout.trajectory import Trajectory
from verl_brorl.rows import TRAIN, Outcome


class Settler:
    def __init__(self, config: DictConfig, settings: Settings) -> None:
        self._filter_metric = filter_metric(config)
        self._length_term = settings.length_term
        self._response_limit = config.actor_rollout_ref.rollout.response_length
        # Python objects cost more to store than tokens do, so rows carry them only where a stage reads them.
        self._for_stock_stages = stock_path_cause(config) is not None
        trainer = config.trainer
        self._dumped = trainer.rollout_data_dir or trainer.validation_data_dir or trainer.log_val_generations

    def settle(self, job: Job, trajectories: list[Trajectory], outcome: Outcome) -> list[dict[str, Any]]:
        """Adds the rows to `outcome`, and returns their fields."""
        stored = []
        for trajectory in trajectories:
            reward = trajectory.reward
            if isinstance(reward, Reward):
                reward = self._apply(job, trajectory, reward)
            if isinstance(reward, Fault):
                outcome.lose(reward.kind, reward.cause)
                continue
            if reward is not None and not trajectory.rows[-1].is_expert:
                outcome.reward_info[trajectory.rows[-1].key] = reward.info
            outcome.rows += trajectory.rows
            for fields, turn in zip(trajectory.fields, trajectory.turns, strict=True):
                if self._dumped or self._for_stock_stages:
                    fields["reward_model"] = job.prompt.get("reward_model") or {}
                if self._for_stock_stages:
                    fields |= {name: job.prompt[name] for name in ("uid", "data_source", "raw_prompt")}
                    info = {"reward_extra_info": reward.info} if reward else {}
                    fields |= {"num_turns": turn.num_turns, "extra_fields": turn.extra_fields | info}
                stored.append(fields)
        return stored

    def _apply(self, job: Job, trajectory: Trajectory, reward: Reward) -> Reward | Fault:
        score, filter_value = reward.score, reward.score
        if job.partition == TRAIN:
            filter_value = self._filter_value(reward)
            if not math.isfinite(filter_value):
                return Fault("reward_not_finite", f"the reward function returned {self._filter_metric}={filter_value}")
            length = sum(row.response_len for row in trajectory.rows)
            score += length_term(self._length_term, length, self._response_limit, job.step)
        for row, fields in zip(trajectory.rows, trajectory.fields, strict=True):
            fields["rm_scores"] = torch.zeros(row.response_len)
            fields["rm_scores"][-1] = row.score = score
            row.correct, row.filter_value = is_correct(reward), filter_value
        return reward

    def _filter_value(self, reward: Reward) -> float:
        if self._filter_metric in (None, "reward"):
            return reward.score
        if self._filter_metric not in reward.info:
            raise UsageError(
                f"algorithm.filter_groups.metric={self._filter_metric} is not among the reward function's results "
                f"{sorted(reward.info)}. Return it, or set the key to one of those or to reward."
            )
        return float(reward.info[self._filter_metric])
