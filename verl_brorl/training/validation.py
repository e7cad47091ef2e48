"""Validation that holds one group's tokens at most, and adds unbiased pass@k to verl's metrics."""

import uuid
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

import numpy as np
import transfer_queue as tq
from verl.trainer.ppo.v1 import PPOTrainer
from verl.utils import tensordict_utils as tu

from verl_brorl.config import scores_after_sampling, shows_validation
from verl_brorl.core import pass_at_k, powers_of_two
from verl_brorl.extras import finite_or_none, is_finite, without_reward
from verl_brorl.rewards.spec import is_right
from verl_brorl.rows import VALIDATION, Group, Row, Sampler
from verl_brorl.run_log import Gaps, ProblemCount, RunLog
from verl_brorl.training.store import CHUNK_ROWS
from verl_brorl.training.transcripts import Transcript, transcripts
from verl_brorl.training.validation_metrics import validation_metrics


class Validation(PPOTrainer):
    replay_buffer: Sampler
    run_log: RunLog

    def _validate(self) -> dict[str, float]:
        if scores_after_sampling(self.config):
            return super()._validate()
        groups: list[Group] = []
        texts: dict[str, Transcript] = {}
        for prompts in self.val_dataloader:
            # verl's batch is the whole file, and a TensorDict takes kilobytes for each cell of text.
            for first in range(0, len(prompts["raw_prompt"]), CHUNK_ROWS):
                self._submit_validation({name: column[first : first + CHUNK_ROWS] for name, column in prompts.items()})
            stored: list[Row] = []
            for group in self.replay_buffer.validation_groups():
                groups.append(group)
                stored += group.outcome.rows
                if len(stored) >= CHUNK_ROWS:
                    texts |= self._take(stored)
            texts |= self._take(stored)
        rollouts = [(group, row) for group in groups for row in group.outcome.rollouts]
        results = {
            row.key: {"reward": row.score} | without_reward(group.outcome.reward_info[row.key])
            for group, row in rollouts
        }
        if texts:
            self._show_validation(groups, texts, results)
        return self._val_metrics_update(
            [group.source for group, _ in rollouts],
            [group.uid for group, _ in rollouts],
            _columns(list(results.values())),
            [row.num_turns for _, row in rollouts],
            expected_acc_counts={(group.source, group.uid): group.size for group in groups},
        )

    def _submit_validation(self, prompts: dict[str, Any]) -> None:
        uids = [str(uuid.uuid4()) for _ in prompts["raw_prompt"]]
        batch = tu.get_tensordict(
            prompts | {"uid": np.array(uids, dtype=object)}, {"global_steps": self.global_steps, "validate": True}
        )
        pending = {"is_prompt": True, "status": "pending", "global_steps": self.global_steps}
        tq.kv_batch_put(uids, VALIDATION, tags=[pending] * len(uids))
        self.agent_loop_manager.generate_sequences(batch)

    def _take(self, rows: list[Row]) -> dict[str, Transcript]:
        """Empties `rows`. They were stored only if their text is shown, which then moves here from TransferQueue."""
        keys, texts = [row.key for row in rows], {}
        if keys and shows_validation(self.config):
            texts = dict(zip(keys, transcripts(rows, VALIDATION, self.tokenizer), strict=True))
            tq.kv_clear(keys, VALIDATION)
        rows.clear()
        return texts

    def _show_validation(self, groups: list[Group], texts: dict[str, Transcript], results: dict[str, Any]) -> None:
        inputs, outputs, _ = zip(*(texts[key] for key in results), strict=True)
        self._maybe_log_val_generations(inputs, outputs, [result["reward"] for result in results.values()])
        if folder := self.config.trainer.validation_data_dir:
            rows = [row for group in groups for row in sorted(group.outcome.rows, key=lambda row: row.position)]
            of_rollout = {row.rollout: results[row.key] for row in rows if row.is_final}
            columns = _columns([of_rollout[row.rollout] | {"uid": row.key} for row in rows])
            inputs, outputs, golds = zip(*(texts[row.key] for row in rows), strict=True)
            self._dump_generations(inputs, outputs, golds, [row.score for row in rows], columns, folder)

    def _val_metrics_update(
        self,
        data_sources: Any,
        sample_uids: Any,
        results: dict[str, list[Any]],
        sample_turns: Any,
        expected_acc_counts: dict[tuple[str, str], int] | None = None,
    ) -> dict[str, float]:
        metrics = super()._val_metrics_update([], [], {}, sample_turns)
        problems = list(zip(data_sources, sample_uids, strict=True))
        metrics |= validation_metrics(problems, _measurable(results), expected_acc_counts)
        groups, self.replay_buffer.validated = self.replay_buffer.validated, {}
        if scores_after_sampling(self.config):
            rewards, right_at = results.get("reward", []), self.config.brorl.right_at
            verdicts = [is_right(*pair, right_at) for pair in zip(rewards, results.get("acc", rewards), strict=True)]
            counts = count_problems([groups[uid] for uid in sample_uids], verdicts)
        else:
            rows = [(group, row) for group in groups.values() for row in group.outcome.rollouts]
            counts = count_problems([group for group, _ in rows], [row.correct for _, row in rows])
        gaps = count_gaps(groups.values(), list(map(str, data_sources)), results)
        hashes, sampling = [(each.prompt_hash, each.problem) for each in groups.values()], self._validation_sampling()
        self.run_log.record_validation(self.global_steps, counts, sampling=sampling, gaps=gaps, prompt_hashes=hashes)
        metrics["val-aux/lost_rollouts"] = sum(group.outcome.lost.total() for group in groups.values())
        return metrics | pass_at_k_metrics(counts, groups.values())

    def _validation_sampling(self) -> dict[str, float]:
        """As in verl's agent loops, `val_kwargs.do_sample` has no part in it."""
        rollout = self.config.actor_rollout_ref.rollout
        settings = {name: rollout.val_kwargs[name] for name in ("temperature", "top_p", "top_k")}
        return settings | {"max_tokens": rollout.response_length}


def _columns(records: Sequence[dict[str, Any]]) -> dict[str, list[Any]]:
    names = dict.fromkeys(name for record in records for name in record)
    return {name: [record.get(name) for record in records] for name in names}


def _measurable(columns: dict[str, list[Any]]) -> dict[str, list[Any]]:
    """verl averages every column that does not start with text, and takes a majority vote on `pred`."""
    measurable: dict[str, list[Any]] = {}
    for name, column in columns.items():
        if name == "pred" and not all(value is None or is_finite(value) for value in column):
            measurable[name] = [None if value is None else str(value) for value in column]
        else:
            measurable[name] = finite_or_none(name, column)
    return measurable


def count_problems(group_of_sample: Sequence[Group], verdicts: Sequence[bool]) -> list[ProblemCount]:
    """Rows of the dataset with the same source and problem count as one."""
    by_problem = defaultdict(list)
    for group, verdict in zip(group_of_sample, verdicts, strict=True):
        by_problem[group.source, group.problem].append(bool(verdict))
    return [ProblemCount(*problem, len(samples), sum(samples)) for problem, samples in by_problem.items()]


def count_gaps(groups: Iterable[Group], sources: Sequence[str], results: dict[str, list[Any]]) -> dict[str, Gaps]:
    """`sources` and the columns of `results` have an entry for each sample that was scored."""
    asked, scored = Counter[str](), Counter(sources)
    for group in groups:
        asked[group.source] += group.size
    timeouts, errors = (
        Counter(
            source for source, flag in zip(sources, results.get(name, ()), strict=False) if is_finite(flag) and flag
        )
        for name in ("verifier_timeout", "verifier_error")
    )
    return {source: Gaps(size - scored[source], timeouts[source], errors[source]) for source, size in asked.items()}


def pass_at_k_metrics(counts: Sequence[ProblemCount], groups: Iterable[Group]) -> dict[str, float]:
    """k goes up to the fewest samples asked of any problem. One that lost samples uses all that it has left."""
    requested: dict[str, dict[str, int]] = defaultdict(lambda: defaultdict(int))
    for group in groups:
        requested[group.source][group.problem] += group.size
    return {
        f"val-core/{source}/acc/pass@{k}": fmean(
            pass_at_k(count.samples, count.correct, min(k, count.samples)) for count in counts if count.source == source
        )
        for source in dict.fromkeys(count.source for count in counts)
        for k in powers_of_two(min(requested[source].values()))
    }
