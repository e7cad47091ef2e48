"""verl's metrics of a step's data, from one number a row. They describe the policy's rollouts, trained on or not.

Those of rewards, advantages and lengths describe first rounds, since only hard prompts get later ones.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from verl.protocol import DataProto
from verl.trainer.ppo.metric_utils import compute_data_metrics, compute_throughout_metrics, compute_timing_metrics
from verl.trainer.ppo.ray_trainer import compute_spec_decode_metrics

from verl_brorl.training.store import TrainRow


def _summary(prefix: str, values: np.ndarray) -> dict[str, float]:
    return {f"{prefix}/mean": values.mean(), f"{prefix}/max": values.max(), f"{prefix}/min": values.min()}


def _as_batch(rows: Sequence[TrainRow]) -> DataProto:
    def column(name: str) -> torch.Tensor:
        return torch.tensor([float(getattr(row, name)) for row in rows])

    def of_width(lengths: torch.Tensor) -> torch.Tensor:
        # verl reads only the width of these, so they need no storage.
        return torch.zeros(()).expand(len(rows), int(lengths.max()))

    prompt_length, response_length, advantages = column("prompt_len"), column("response_len"), column("advantage")
    tensors = {
        "token_level_scores": column("score")[:, None],
        "token_level_rewards": column("reward")[:, None],
        "advantages": advantages[:, None],
        "returns": advantages[:, None],
        "response_mask": column("policy_tokens")[:, None],
        "prompt_length": prompt_length,
        "response_length": response_length,
        "prompts": of_width(prompt_length),
        "responses": of_width(response_length),
    }
    turns = {"__num_turns__": np.array([row.num_turns for row in rows])}
    return DataProto.from_dict(tensors, turns, meta_info={"global_token_num": [row.seq_len for row in rows]})


def data_metrics(rows: Sequence[TrainRow], timing: dict[str, float], gpus: int, step: int) -> dict[str, Any]:
    rollouts = [row for row in rows if row.is_rollout]
    first = [row for row in rollouts if not row.is_later] or rollouts
    batch = _as_batch(first)
    metrics = compute_data_metrics(batch, use_critic=False)
    if tokens := sum(row.policy_tokens for row in first):
        over_tokens = sum(row.advantage * row.policy_tokens for row in first) / tokens
        metrics["critic/advantages/mean"] = metrics["critic/returns/mean"] = over_tokens
    all_rows = batch if len(first) == len(rows) else _as_batch(rows)
    metrics |= compute_timing_metrics(all_rows, timing) | compute_throughout_metrics(all_rows, timing, gpus)
    if all(row.speculation for row in rollouts):
        drafted, accepted, steps = np.array([row.speculation for row in rollouts]).T.tolist()
        metrics |= compute_spec_decode_metrics(drafted, accepted, steps, np.ones(len(rollouts), dtype=bool))
    trained = [row for row in rows if row.weight]
    trained_tokens, all_tokens = (sum(row.loss_tokens for row in each) for each in (trained, rows))
    metrics["brorl/trained/row_share"] = len(trained) / len(rows)
    metrics["brorl/trained/token_share"] = trained_tokens / max(1, all_tokens)
    oldest, newest = np.array([(row.min_global_steps, row.max_global_steps) for row in rollouts]).T
    return (
        metrics
        | _summary("training/num_turns", np.array([row.num_turns for row in rollouts]))
        | _summary("training/off_policy/trajectory_spans", newest - oldest + 1)
        | _summary("training/off_policy/trajectory_staleness", step - 1 - newest)
        | _summary("training/off_policy/trajectory_staleness_worst", step - 1 - oldest)
    )
