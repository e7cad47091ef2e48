"""A finished rollout or an expert trace, and its way into TransferQueue as rows.

A trajectory without a sound reward is lost, never scored 0.
"""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transfer_queue as tq
from omegaconf import DictConfig
from tensordict import NonTensorStack, TensorDict
from verl.experimental.agent_loop import AgentLoopOutput

from verl_brorl.config.derived import (
    filter_metric,
    logs_validation_samples,
    padded_stages_cause,
    scores_after_sampling,
    setting_needing_rollout_log_probs,
)
from verl_brorl.config.settings import Settings
from verl_brorl.errors import UsageError
from verl_brorl.methods.prorl import length_term
from verl_brorl.record.successes import Success, is_rare
from verl_brorl.rewards.extras import without_reward
from verl_brorl.rollout.jobs import Job
from verl_brorl.rollout.paid_answers import describe_paid_answer
from verl_brorl.rollout.scoring.messages import Fault, Reward, Turn, number_fault
from verl_brorl.rows import TRAIN, Outcome, Row, to_nested_tensor
from verl_brorl.text.chat_tokens import Context, rollout_context

logger = logging.getLogger(__name__)

_SPECULATION = ("spec_num_draft_tokens", "spec_num_accepted_tokens", "spec_num_verify_steps")

# The filter's key counts as mistyped once this many prompts have been scored and no result has had it.
_PROMPTS_TO_FIND_FILTER_KEY = 16
_NO_LOG_PROBS = "a rollout came without a number for each token in response_logprobs"
_NO_ROUTES = (
    "a rollout came without the routed_experts that actor_rollout_ref.rollout.enable_rollout_routing_replay needs"
)


@dataclass
class Trajectory:
    """One entry of `rows`, `fields` and `turns` for each output. Single-turn rollouts and experts have one."""

    rows: list[Row]
    fields: list[dict[str, Any]]
    turns: list[Turn]
    reward: Reward | Fault | None = None
    is_unfinished: bool = False
    prompt_only_output: AgentLoopOutput | None = None  # its prompt, if experts may need it


def _to_tensor(values: Sequence[float], dtype: type) -> torch.Tensor:
    """Converts a list to a tensor through numpy, which is several times faster than torch.tensor on a long one."""
    return torch.from_numpy(np.fromiter(values, dtype, len(values)))


def token_fields(output: AgentLoopOutput) -> dict[str, Any]:
    """Returns the tensors that are stored for a text-only row. The model workers derive verl's others from these."""
    fields = {
        "input_ids": _to_tensor(output.prompt_ids + output.response_ids, np.int64),
        "loss_mask": _to_tensor(output.response_mask, np.int64),
    }
    if output.response_logprobs is not None:
        fields["rollout_log_probs"] = _to_tensor(output.response_logprobs, np.float32)
    if output.routed_experts is not None or "teacher_ids" in output.extra_fields:
        stock = output.as_dict()
        fields |= {name: stock[name] for name in ("routed_experts", "teacher_ids", "teacher_logprobs") if name in stock}
        for name in ("teacher_ids", "teacher_logprobs"):
            output.extra_fields.pop(name, None)
    return fields


def padded_stage_fields(row: Row, fields: dict[str, Any]) -> dict[str, Any]:
    """Returns the further tensors that verl's own stages read: prompts, responses, response mask and positions."""
    return {
        "prompts": fields["input_ids"][: row.prompt_len],
        "responses": fields["input_ids"][row.prompt_len :],
        "response_mask": torch.zeros_like(fields["loss_mask"]) if row.is_expert else fields["loss_mask"].clone(),
        "position_ids": fields.get("position_ids", torch.arange(row.seq_len)),
    }


def build_row(uid: str, number: int, index: int, output: AgentLoopOutput, step: int, is_final: bool) -> Row:
    """Returns the metadata of one agent loop output as a Row: its lengths, turns and versions of the weights."""
    extra = output.extra_fields
    oldest, newest = extra.get("min_global_steps"), extra.get("max_global_steps")
    return Row(
        uid,
        number,
        index,
        prompt_len=len(output.prompt_ids),
        response_len=len(output.response_ids),
        loss_tokens=sum(output.response_mask),
        num_turns=output.num_turns,
        global_steps=step,
        # A row that does not say which weights wrote it, such as an expert, counts as the latest weights' work.
        min_global_steps=step - 1 if oldest is None else oldest,
        max_global_steps=step - 1 if newest is None else newest,
        is_final=is_final,
        speculation=[int(extra[name]) for name in _SPECULATION] if _SPECULATION[0] in extra else None,
    )


async def store(partition: str, rows: list[Row], fields: list[dict[str, Any]]) -> None:
    """Writes the rows to TransferQueue in one call. As in a read, only the fields that every row has count."""
    columns = {name: [row[name] for row in fields] for name in fields[0] if all(name in row for row in fields)}
    packed = {
        name: to_nested_tensor(values) if isinstance(values[0], torch.Tensor) else NonTensorStack(*values)
        for name, values in columns.items()
    }
    await tq.async_kv_batch_put(
        keys=[row.key for row in rows],
        partition_id=partition,
        fields=TensorDict(packed, batch_size=len(rows)),
        tags=[row.tag() for row in rows],
    )


class RowFinalizer:
    """Gives scored trajectories their final scores and stored fields, or counts them as lost."""

    def __init__(self, config: DictConfig, settings: Settings, context: Context | None = None) -> None:
        self._filter_metric = filter_metric(config)
        self._filter_key_seen = False
        self._prompts_without_filter_key: set[str] = set()
        self._length_term = settings.length_term
        rollout = config.actor_rollout_ref.rollout
        self._response_limit = rollout.response_length
        self._context = context or rollout_context(rollout, None)
        self._log_probs_needed_by = setting_needing_rollout_log_probs(config)
        self._warns_of_log_probs = rollout.calculate_log_probs
        self._needs_routes = rollout.enable_rollout_routing_replay
        # Python objects cost more to store than tokens do, so rows carry them only where a stage reads them.
        self._for_padded_stages = padded_stages_cause(config) is not None
        self._dumped = config.trainer.rollout_data_dir or logs_validation_samples(config)
        self._stores_validation = logs_validation_samples(config) or scores_after_sampling(config)

    def finalize(self, job: Job, trajectories: list[Trajectory], outcome: Outcome) -> list[dict[str, Any]]:
        """Adds the rows to `outcome`, and returns the fields to store for them, if any stage will read them."""
        stored = []
        for trajectory in trajectories:
            reward = self._check_required_fields(job, trajectory) or trajectory.reward
            if isinstance(reward, Reward):
                reward = self._set_scores(job, trajectory, reward)
            if isinstance(reward, Fault):
                outcome.record_lost(reward.kind, reward.cause)
                continue
            if reward is not None and not trajectory.rows[-1].is_expert:
                outcome.grades.add(reward.info.get("acc", reward.score))
                if trajectory.is_unfinished:
                    outcome.unfinished += 1
                if "acc" in reward.info:  # verl copies a plain score there, and its mean is read as the accuracy
                    reward.info["acc"] = float(reward.is_right)
                outcome.reward_info[trajectory.rows[-1].key] = reward.info
            outcome.rows += trajectory.rows
            for row, fields, turn in zip(trajectory.rows, trajectory.fields, trajectory.turns, strict=True):
                if self._dumped or self._for_padded_stages:
                    fields["reward_model"] = job.prompt.get("reward_model") or {}
                if self._for_padded_stages:
                    fields |= padded_stage_fields(row, fields)
                    if reward:
                        fields["rm_scores"] = torch.zeros(row.response_len)
                        fields["rm_scores"][-1] = row.score
                    fields |= {name: job.prompt[name] for name in ("uid", "data_source", "raw_prompt")}
                    info = {"reward_extra_info": without_reward(reward.info)} if reward else {}
                    fields |= {"num_turns": turn.num_turns, "extra_fields": turn.extra_fields | info}
                stored.append(fields)
        if not (self._for_padded_stages or any(row.is_masked for row in outcome.rows)):
            stored = [{name: value for name, value in fields.items() if name != "loss_mask"} for fields in stored]
        return stored if job.partition == TRAIN or self._stores_validation else []

    def _check_required_fields(self, job: Job, trajectory: Trajectory) -> Fault | None:
        """Drops malformed rollout log-probabilities, and returns a fault if a training row lacks a field that it needs.

        A field that one row lacks is dropped for all rows that are stored or read with it.
        """
        for row, fields in zip(trajectory.rows, trajectory.fields, strict=True):
            log_probs = fields.get("rollout_log_probs")
            if log_probs is not None and (len(log_probs) != row.response_len or np.isnan(log_probs.numpy()).any()):
                del fields["rollout_log_probs"]
            if job.partition != TRAIN:
                continue
            if self._needs_routes and "routed_experts" not in fields:
                return Fault("agent_loop", _NO_ROUTES)
            if "rollout_log_probs" not in fields and self._log_probs_needed_by:
                return Fault("agent_loop", f"{_NO_LOG_PROBS}, which {self._log_probs_needed_by} needs")
            if "rollout_log_probs" not in fields and self._warns_of_log_probs:
                self._warns_of_log_probs = False
                logger.warning("Metrics that compare the server with the actor are incomplete: %s.", _NO_LOG_PROBS)
        return None

    def _set_scores(self, job: Job, trajectory: Trajectory, reward: Reward) -> Reward | Fault:
        """Sets each row's score with the length term, its correctness and its filter value.

        Returns the reward, or a fault if it has no usable filter value.
        """
        score = filter_value = reward.score
        self._filter_key_seen |= self._filter_metric in reward.info
        if job.partition == TRAIN:
            if isinstance(value := self._filter_value(job, reward), Fault):
                return value
            filter_value = value
            length = sum(row.response_len for row in trajectory.rows)
            score += length_term(self._length_term, length, self._longest_response(trajectory.rows[0]), job.step)
        for row in trajectory.rows:
            row.score, row.correct, row.filter_value = score, reward.is_right, filter_value
        return reward

    def _longest_response(self, row: Row) -> int:
        """Returns the most tokens that a response to the row's prompt may have, by the limit and the context."""
        return max(1, int(min(self._response_limit, self._context.room(row.prompt_len))))

    def _filter_value(self, job: Job, reward: Reward) -> float | Fault:
        """Returns the reward's value that dynamic sampling compares, or a fault if it is missing or no number."""
        if self._filter_metric is None or self._filter_metric == "reward":
            return reward.score
        if self._filter_metric in reward.info:
            value = reward.info[self._filter_metric]
            with suppress(TypeError, ValueError):
                value = float(value)  # as in verl, a number may come as text
            return number_fault(self._filter_metric, value) or value
        cause = (
            f"algorithm.filter_groups.metric={self._filter_metric} is not among the reward function's results "
            f"{sorted(reward.info)}. Return it, or set the key to one of those or to reward."
        )
        if not self._filter_key_seen:
            self._prompts_without_filter_key.add(job.uid)
            if len(self._prompts_without_filter_key) >= _PROMPTS_TO_FIND_FILTER_KEY:
                raise UsageError(cause)
        return Fault("reward_error", cause)


class SuccessFinder:
    """Sends the driver a job's first right answer, and its response if that may be rare in the whole group."""

    def __init__(self, settings: Settings, tokenizer: Any, stop_ids: set[int]) -> None:
        self._tokenizer, self._stop_ids = tokenizer, stop_ids
        self._is_on, self._warns = settings.record.max_kept_mb > 0, settings.expert.own

    def add_first_success(self, job: Job, trajectories: list[Trajectory], outcome: Outcome) -> None:
        """Adds the job's first right answer to `outcome`, and that rollout's tokens if its success may be rare.

        `outcome` must already have the job's rows.
        """
        right = sorted(row.number for row in outcome.rollouts if row.correct)
        if not (job.partition == TRAIN and right):
            return
        first_right = next(each for each in trajectories if each.rows[0].number == right[0])
        outcome.paid_answer = describe_paid_answer(self._tokenizer, first_right.turns[-1].response_ids, job.prompt)
        if not (self._is_on and (job.is_later or is_rare(len(right), len(outcome.rollouts)))):
            return
        if len(first_right.rows) == 1:
            outcome.success = (
                right[0],
                self._to_success(first_right.rows[0], first_right.fields[0], first_right.turns[0]),
            )
        elif self._warns:
            self._warns = False
            logger.warning("brorl.expert.own cannot keep a rollout for which the agent loop returns several outputs.")

    def _to_success(self, row: Row, fields: dict[str, Any], turn: Turn) -> Success:
        """Returns a right rollout in the form in which it is kept: text, tokens, log-probabilities and mask."""
        ids, log_probs = turn.response_ids.astype(np.int32), fields.get("rollout_log_probs")
        is_one_turn = not row.is_masked and int(ids[-1]) in self._stop_ids
        return Success(
            self._tokenizer.decode(ids.tolist(), skip_special_tokens=True) if is_one_turn else None,
            ids,
            None if log_probs is None else log_probs.numpy(),
            fields["loss_mask"].numpy().astype(bool) if row.is_masked else None,
            row.num_turns,
        )
