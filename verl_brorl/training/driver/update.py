"""One update of the actor: its rows, their mini-batches and their advantages. verl passes it from stage to stage."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from omegaconf import DictConfig
from torch import Tensor
from verl.protocol import DataProto
from verl.trainer.ppo.v1.utils import compute_advantage_for_multi_trajectories
from verl.utils.seqlen_balancing import calculate_workload, get_seqlen_balanced_partitions, log_seqlen_unbalance

from verl_brorl.config.derived import filter_metric
from verl_brorl.config.settings import ExpertSettings, Settings
from verl_brorl.methods import ESTIMATORS, Scores, minibatches
from verl_brorl.rows import TrainRow
from verl_brorl.training.driver.group_placement import partition_groups
from verl_brorl.training.ranks.passes import PassStats


class Update:
    """The rows of one actor update, from all that were sampled to the mini-batches that the ranks train on."""

    def __init__(self, rows: Sequence[TrainRow], config: DictConfig, settings: Settings) -> None:
        self._config, self._settings = config, settings
        filters = filter_metric(config) is not None
        self.sampled = minibatches.sort_by_group(
            minibatches.drop_untrainable_groups(rows, filters)
        )  # every row of the kept groups
        self.mini_batches: list[list[TrainRow]] = []  # the rows that reach the model, if any do, with their weights
        self.trained: list[TrainRow] = []  # the same rows, in the order in which verl hands them to the ranks
        self.stats = PassStats()  # of the model's passes over them

    def split(self, proportions: Sequence[int], multiple: int, rng: np.random.Generator) -> None:
        """Chooses the rows to train on, weights them, and splits them into mini-batches in these proportions."""
        # Settings under which the model's passes would change the advantages are refused where rows are drawn by them.
        shuffles, n = self._config.actor_rollout_ref.actor.shuffle, self._config.actor_rollout_ref.rollout.n
        self.mini_batches = minibatches.weigh_and_split(
            self.sampled, self._settings, n, proportions, multiple, shuffles, self._compute_advantages, rng
        )

    def pad_and_partition(
        self, ranks: int, multiple: int, make_padding_rows: Callable[[int], list[TrainRow]]
    ) -> dict[str, float]:
        """Pads the mini-batches to one size, as verl needs, and balances each over the ranks. Returns metrics."""
        if not self.mini_batches:
            return {}
        size = minibatches.round_up(max(map(len, self.mini_batches)), multiple)
        padding = make_padding_rows(sum(size - len(mini_batch) for mini_batch in self.mini_batches))
        for mini_batch in self.mini_batches:
            mini_batch += [padding.pop() for _ in range(size - len(mini_batch))]
        rows = [row for mini_batch in self.mini_batches for row in mini_batch]
        partitions = partition_mini_batches(self.mini_batches, ranks, self._settings.share_prompts)
        self.trained = [rows[index] for partition in partitions for index in partition]
        return log_seqlen_unbalance([row.seq_len for row in rows], partitions, prefix="global_seqlen")

    @property
    def stored(self) -> list[TrainRow]:
        """Returns the rows that stay in TransferQueue until the step ends. verl fails if it finds none to clear."""
        return self.trained or self.sampled[:1]

    def penalise_kl(self, controller: Any) -> dict[str, float]:
        """Subtracts the KL penalty from each rollout's reward, updates the KL controller, and returns its metrics."""
        rollouts = [row for row in self.trained if row.is_rollout]
        beta, total = controller.value, 0.0
        for row in rollouts:
            if row.policy_tokens:
                row.reward = row.score - beta * self.stats.divergences[row.key]
                total += self.stats.divergences[row.key] / row.policy_tokens
        controller.update(current_kl=total / len(rollouts), n_steps=len(rollouts))
        return {"actor/reward_kl_penalty": total / len(rollouts), "actor/reward_kl_penalty_coeff": beta}

    def assign_advantages(self) -> None:
        """Computes and sets each sampled row's advantage, after taking rejected tokens off its token count.

        As in verl, rejected tokens count for the KL penalty, but not from here on.
        """
        for row in self.trained:
            row.policy_tokens = self.stats.accepted_tokens.get(row.key, row.policy_tokens)
        for row, advantage in zip(self.sampled, self._compute_advantages(), strict=True):
            row.advantage = advantage

    def _compute_advantages(self) -> list[float]:
        """Returns the advantage of each sampled row under the configured estimator."""
        return compute_row_advantages(self.sampled, self._config.algorithm, self._settings.expert)


def partition_mini_batches(
    mini_batches: list[list[TrainRow]], ranks: int, shares_prompts: bool = False
) -> list[list[int]]:
    """Returns each rank's indices into the joined mini-batches: an equal and balanced piece of each, in order."""
    partitions: list[list[int]] = [[] for _ in range(ranks)]
    offset = 0
    for mini_batch in mini_batches:
        pieces = partition_groups(mini_batch, ranks) if shares_prompts else _partition_rows(mini_batch, ranks)
        for partition, piece in zip(partitions, pieces, strict=True):
            partition += [offset + index for index in piece]
        offset += len(mini_batch)
    return partitions


def _partition_rows(rows: Sequence[TrainRow], ranks: int) -> list[list[int]]:
    """Returns each rank's row indices, equally many and balanced in workload by verl's partitioner."""
    # As a list: verl's partitioner is pure Python, and 12 times slower on a tensor.
    workloads = calculate_workload(torch.tensor([row.seq_len for row in rows])).tolist()
    return get_seqlen_balanced_partitions(workloads, ranks, True)


def compute_row_advantages(rows: Sequence[TrainRow], algorithm: DictConfig, expert: ExpertSettings) -> list[float]:
    """Returns one advantage per row, from our or verl's estimator of the name `algorithm.adv_estimator`."""
    estimator = ESTIMATORS[algorithm.adv_estimator]
    if estimator.function is None:
        return _compute_verl_advantages(rows, algorithm).tolist()
    # As under verl's grpo, ours count a rollout with several outputs once.
    counted = rows if estimator.counts_each_output else [row for row in rows if row.is_final]
    weights = torch.tensor([row.share_weight for row in counted], dtype=torch.float64)
    tokens = torch.tensor([row.loss_tokens if row.is_expert else row.policy_tokens for row in counted]).double()
    options = {str(key): value for key, value in algorithm.items()} | {"divide_by_std": expert.divide_by_std}
    is_right = torch.tensor([row.correct for row in counted])
    scores = Scores(
        _reward_tensor(counted),
        minibatches.advantage_group_indices(counted),
        weights,
        tokens,
        options,
        is_right=is_right,
    )
    advantages = estimator.function(scores)
    if estimator.counts_each_output:
        return advantages.tolist()
    if not (advantages.shape == weights.shape and advantages.isfinite().all()):
        raise ValueError(f"algorithm.adv_estimator={algorithm.adv_estimator} must give each reward one finite number.")
    return minibatches.broadcast_to_outputs(advantages, counted, rows)


def _reward_tensor(rows: Sequence[TrainRow]) -> Tensor:
    return torch.tensor([row.reward for row in rows], dtype=torch.float32)


def _compute_verl_advantages(rows: Sequence[TrainRow], algorithm: DictConfig) -> Tensor:
    """Returns one advantage per row from one of verl's own estimators, run on a batch with one token per row."""
    data = DataProto.from_dict(
        tensors={"token_level_rewards": _reward_tensor(rows)[:, None], "response_mask": torch.ones(len(rows), 1)},
        non_tensors={"uid": np.array([row.advantage_group_id for row in rows], dtype=object)},
    )
    data = compute_advantage_for_multi_trajectories(
        data,
        batch_keys=[row.key for row in rows],
        adv_estimator=algorithm.adv_estimator,
        norm_adv_by_std_in_grpo=algorithm.norm_adv_by_std_in_grpo,
        config=algorithm,
    )
    return data.batch["advantages"][:, 0]
