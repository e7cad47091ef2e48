"""What a step has done: its metrics, its line in the run log, and whether it had anything to learn from."""

import logging
import re
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from statistics import fmean
from typing import Any

import numpy as np
import torch
from omegaconf import DictConfig, OmegaConf
from transfer_queue import KVBatchMeta
from verl.protocol import DataProto
from verl.trainer.ppo.metric_utils import compute_data_metrics, compute_throughout_metrics, compute_timing_metrics
from verl.trainer.ppo.ray_trainer import compute_spec_decode_metrics

from verl_brorl.config.derived import filter_metric, load_settings
from verl_brorl.config.paths import RECIPE_KEY
from verl_brorl.errors import UsageError
from verl_brorl.rows import Row, StepReport, TrainRow
from verl_brorl.run_log import RunLog, read_history, visit_columns
from verl_brorl.training.store import train_rows

logger = logging.getLogger(__name__)

_REWARD_PART = re.compile("brorl/reward/(.+)")


class Tally:
    """Counts the tokens of each model pass, and sums entropy, over all updates of one step."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        """Resets the counts for a new step."""
        self.tokens = Counter[str]()  # by pass
        self.entropy = np.zeros(2)  # the weighted sum of entropy, and the weighted count of tokens

    def add(self, name: str, rows: Iterable[Row], epochs: int = 1) -> None:
        """Adds the rows' prompt and response tokens, once per epoch, to the count of the pass `name`.

        Padding is left out, as it follows from the layout of the GPUs.
        """
        self.tokens[name] += epochs * sum(row.seq_len for row in rows if not row.is_padding)

    def add_batch(self, name: str, batch: KVBatchMeta, epochs: int = 1) -> None:
        """Adds the tokens of one of verl's batches to the count of the pass `name`."""
        self.add(name, train_rows(batch), epochs)

    @property
    def token_entropy(self) -> float | None:
        """Returns the step's mean entropy per token, or None if no token was counted."""
        total, tokens = self.entropy.tolist()
        return total / tokens if tokens else None

    def metrics(self) -> dict[str, float]:
        """Returns each pass's token count, and the mean entropy per token, as metrics."""
        metrics: dict[str, float] = {f"brorl/trained/tokens/{name}": count for name, count in self.tokens.items()}
        if self.token_entropy is not None:
            metrics["brorl/token_entropy"] = self.token_entropy
        return metrics


class StepLog:
    """Writes each step's line in the run log. The line follows the step's checkpoint, so that holds a copy."""

    report: StepReport  # of the latest step's groups

    def __init__(
        self,
        config: DictConfig,
        resumed_step: int,
        last_step: int,
        tally: Tally,
        earlier_visits: np.ndarray | None = None,
        **lineage: Any,
    ) -> None:
        """Opens the run log. The record starts from `earlier_visits`, and `lineage` says whose checkpoint it is."""
        trainer = config.trainer
        origin: dict[str, Any] = lineage | {
            "method": _describe_method(config),
            "visits": _visit_columns_or_none(earlier_visits),
        }
        self.run_log = RunLog(trainer.default_local_dir, resumed_step, val_only=trainer.val_only, **origin)
        self._validate_every, self._last_step, self._tally = trainer.test_freq, last_step, tally

    def backfill_step(self, step: int, saved: Mapping[str, Any]) -> bool:
        """Writes the resumed step's line if a kill just after its checkpoint kept it out of the run log.

        Returns True if that step's validation was due and is missing too.
        """
        if not saved["step_figures"]:
            return False
        try:
            history = read_history(self.run_log.path)
        except UsageError as error:
            logger.warning("The run goes on, but `verl-brorl report` will not read its log: %s", error)
            return False
        if step not in history.steps:
            self.run_log.record_step(step, **saved["step_figures"])
        return saved["validation_due"] and step not in history.validations

    def begin_step(self) -> None:
        """Starts the step's timer and resets its token counts."""
        self._started = time.monotonic()
        self._tally.clear()

    def state(self, step: int) -> dict[str, Any]:
        """Returns what a checkpoint keeps of this step: its run log fields, and whether a validation is due."""
        every = self._validate_every
        return {
            "step_figures": self._run_log_fields(time.monotonic() - self._started),
            "validation_due": every > 0 and (step % every == 0 or step >= self._last_step),
        }

    def end_step(self, step: int, metrics: dict[str, Any], seconds: float) -> None:
        """Adds the plugin's metrics to `metrics`, and writes the step's line in the run log."""
        metrics |= self.report.metrics | self._tally.metrics()
        from_verl: dict[str, Any] = {
            "entropy": metrics.get("actor/entropy"),
            "reward": metrics.get("critic/score/mean"),
        }
        self.run_log.record_step(step, **from_verl, **self._run_log_fields(seconds))

    def _run_log_fields(self, seconds: float) -> dict[str, Any]:
        """Returns the fields of the step's line in the run log, such as its tokens, accuracy and duration."""
        names = ("generated_tokens", "rollouts", "accuracy")
        metrics, kinds = self.report.metrics, ("all_wrong", "mixed", "all_right")
        shares = {kind: metrics[key] for kind in kinds if (key := f"brorl/groups/{kind}") in metrics}
        parts = {part[1]: mean for key, mean in metrics.items() if (part := _REWARD_PART.fullmatch(key))}
        return {name: getattr(self.report, name) for name in names} | {
            "seconds": seconds,
            "cap": metrics.get("brorl/grow/cap"),
            "groups": shares or None,
            "reward_parts": parts or None,
            "trained_tokens": dict(self._tally.tokens),
            "token_entropy": self._tally.token_entropy,
            "skipped": metrics.get("brorl/sampling/skipped"),
            "visits": _visit_columns_or_none(self.report.visits),
        }


def _visit_columns_or_none(visits: np.ndarray | None) -> dict[str, list[Any]] | None:
    """Returns the per-problem sampling results as lists for the run log, or None if there are none."""
    return visit_columns(visits) if visits is not None and len(visits) else None


def _describe_method(config: DictConfig) -> dict[str, Any]:
    """Returns the recipe, N, estimator and other settings that `verl-brorl report` needs to give advice."""
    settings = asdict(load_settings(config))
    return {
        "recipe": OmegaConf.select(config, RECIPE_KEY) or "",
        "n": config.actor_rollout_ref.rollout.n,
        "estimator": str(config.algorithm.adv_estimator),
        "dynamic_sampling": filter_metric(config) is not None,
    } | {name: settings[name] for name in ("seed", "plan", "choice", "grow", "expert", "revisit")}


def _mean_max_min(prefix: str, values: np.ndarray) -> dict[str, float]:
    return {f"{prefix}/mean": values.mean(), f"{prefix}/max": values.max(), f"{prefix}/min": values.min()}


def _to_data_proto(rows: Sequence[TrainRow]) -> DataProto:
    """Builds a stand-in batch with one value per row, which is enough for verl's metric functions."""

    def column(name: str) -> torch.Tensor:
        return torch.tensor([float(getattr(row, name)) for row in rows])

    def placeholder(lengths: torch.Tensor) -> torch.Tensor:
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
        "prompts": placeholder(prompt_length),
        "responses": placeholder(response_length),
    }
    turns = {"__num_turns__": np.array([row.num_turns for row in rows])}
    return DataProto.from_dict(tensors, turns, meta_info={"global_token_num": [row.seq_len for row in rows]})


def data_metrics(rows: Sequence[TrainRow], timing: dict[str, float], gpus: int, step: int) -> dict[str, Any]:
    """Returns verl's data, timing, throughput and staleness metrics of a step, computed from one value per row.

    They describe the policy's rollouts, trained on or not. Those of rewards, advantages and lengths describe first
    rounds, since only hard prompts get later ones.
    """
    rollouts = [row for row in rows if row.is_rollout]
    first_round = [row for row in rollouts if not row.is_later] or rollouts
    batch = _to_data_proto(first_round)
    metrics = compute_data_metrics(batch, use_critic=False)
    if tokens := sum(row.policy_tokens for row in first_round):
        token_mean = sum(row.advantage * row.policy_tokens for row in first_round) / tokens
        metrics["critic/advantages/mean"] = metrics["critic/returns/mean"] = token_mean
    all_rows = batch if len(first_round) == len(rows) else _to_data_proto(rows)
    metrics |= compute_timing_metrics(all_rows, timing) | compute_throughout_metrics(all_rows, timing, gpus)
    if all(row.speculation for row in rollouts):
        drafted, accepted, steps = np.array([row.speculation for row in rollouts]).T.tolist()
        metrics |= compute_spec_decode_metrics(drafted, accepted, steps, np.ones(len(rollouts), dtype=bool))
    trained = [row for row in rows if row.weight]
    trained_tokens, all_tokens = sum(row.loss_tokens for row in trained), sum(row.loss_tokens for row in rows)
    metrics["brorl/trained/row_share"] = len(trained) / len(rows)
    metrics["brorl/trained/token_share"] = trained_tokens / max(1, all_tokens)
    oldest, newest = np.array([(row.min_global_steps, row.max_global_steps) for row in rollouts]).T
    return (
        metrics
        | _mean_max_min("training/num_turns", np.array([row.num_turns for row in rollouts]))
        | _mean_max_min("training/off_policy/trajectory_spans", newest - oldest + 1)
        | _mean_max_min("training/off_policy/trajectory_staleness", step - 1 - newest)
        | _mean_max_min("training/off_policy/trajectory_staleness_worst", step - 1 - oldest)
    )


class IdleSteps:
    """Stops a run whose steps have long had nothing to learn from, and says why."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._idle: list[Mapping[str, float]] = []  # the metrics of the latest steps in a row that were idle
        self.has_learnt = False  # since the launch

    def count_and_check_limit(self, had_signal: bool, report: StepReport) -> bool:
        """Counts a step, and returns True once too many steps in a row have had nothing to learn from."""
        self._idle = [] if had_signal else [*self._idle, report.metrics]
        self.has_learnt |= had_signal
        return len(self._idle) >= self._limit

    def build_error(self, is_saved: bool) -> UsageError:
        """Returns the error that stops the run after too many idle steps, with their likely cause."""
        return UsageError(
            f"The last {len(self._idle)} steps had nothing to learn from, so the run stops"
            f"{', with this step saved' if is_saved else ''}. {explain_idle_steps(self._idle)} "
            f"To wait longer, raise brorl.max_idle_steps."
        )


def explain_idle_steps(steps: Sequence[Mapping[str, float]]) -> str:
    """Returns the likely reason why these steps had nothing to learn from, with advice, judged from their metrics."""

    def mean(name: str) -> float:
        return fmean(step.get(f"brorl/{name}", 0) for step in steps)

    if (share := mean("rollout/unfinished_share")) > 0.5:
        return (
            f"{share:.0%} of the responses were cut off or never ended their thinking. Raise data.max_response_length."
        )
    if mean("groups/all_right") > mean("groups/all_wrong"):
        return f"{mean('groups/all_right'):.0%} of the groups were all right. Use harder prompts, or check the reward."
    return (
        f"{mean('groups/all_wrong'):.0%} of the groups were all wrong. Check with brorl.rehearse=true that the reward "
        "pays a right answer, or use easier prompts or experts."
    )
