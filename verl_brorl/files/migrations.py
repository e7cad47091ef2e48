"""Brings what earlier releases stored into today's form: checkpoints, run logs and evaluations."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Sized
from pathlib import Path
from typing import Any

import numpy as np

from verl_brorl.errors import UsageError
from verl_brorl.record.table import PromptRecord
from verl_brorl.text.identity import Chat, content_digest, fingerprint, question_id, without_gold

_MODEL_KEY = "actor_rollout_ref.model.path"


def checkpoint_state(stored: dict[str, Any]) -> dict[str, Any]:
    """Returns a checkpoint's stored state with every field of today's, empty where it was not recorded.

    A checkpoint of stock verl has recorded none.
    """
    state: dict[str, Any] = {"version": 1, "identity": {}, "reference_step": 0, "validation_due": False}
    state |= dict.fromkeys(("sampler", "n", "kl", "data_order", "seeds", "step_figures", "record", "launch", "origin"))
    state |= {"models": {}, "tuning": {}, "is_temporary": False} | stored
    if path := state["identity"].pop(_MODEL_KEY, None):  # a model was known by its path alone
        state["models"] = {_MODEL_KEY: {"path": path, "digest": None}}
    if state["n"]:
        state["tuning"].setdefault("actor_rollout_ref.rollout.n", state["n"])
    return state | {"sampler": state["sampler"] and {"plans": {}} | state["sampler"]}


def correct_visit_counts(stored: PromptRecord, from_log: PromptRecord) -> PromptRecord:
    """Returns a checkpoint's record with its visit counts corrected from the record that the run log rebuilds.

    Earlier releases counted a prompt's copies in one step as several visits.
    """
    rows = stored.rows
    _, places, in_log = np.intersect1d(rows["problem"], from_log.rows["problem"], return_indices=True)
    old, new = rows[places], from_log.rows[in_log]
    had_copies = (old["samples"] == new["samples"]) & (old["visits"] > new["visits"])
    new["prefix"], new["in_data"] = old["prefix"], old["in_data"]
    # No log says where an expert ended a streak of failures.
    new["streak"] = np.where(new["streak"] < 0, np.maximum(new["streak"], old["streak"]), new["streak"])
    rows[places[had_copies]] = new[had_copies]
    return PromptRecord.from_rows(rows)


def prompt_hash(messages: Chat) -> str:
    """Returns the hash by which earlier releases logged a problem. New logs give it too, so that the two compare."""
    text = json.dumps(list(messages), sort_keys=True, default=content_digest)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def ids_by_prompt_hash(problems_by_hash: Mapping[str, set[str]]) -> dict[str, str]:
    """Maps each `prompt_hash` to its problem's id, leaving out one that problems with different tools share."""
    return {name: min(problems) for name, problems in problems_by_hash.items() if len(problems) == 1}


def is_from_running_trainer(step: int, resumed_step: int, trainer_step: int) -> bool:
    """Returns whether a log line of `step` follows on from a trainer's last step, and not from a newer launch's start.

    Earlier releases did not mark the lines of a `val_only` launch that ran beside a trainer.
    """
    return step - resumed_step not in (0, 1) and step - trainer_step in (0, 1)


def rename_problems(counts: list[Any], ids: Mapping[str, str]) -> list[Any]:
    """Returns a validation's `ProblemCount`s with each name replaced as `ids` says, adding up those that then match."""
    if ids.keys().isdisjoint(count.problem for count in counts):
        return counts
    totals: dict[tuple[str, str], tuple[int, int]] = {}
    for count in counts:
        samples, correct = totals.get(key := (count.source, ids.get(count.problem, count.problem)), (0, 0))
        totals[key] = samples + count.samples, correct + count.correct
    return [type(counts[0])(*key, *total) for key, total in totals.items()]


def merge_golds_like(other: Sequence[Any], counts: Sequence[Any]) -> Sequence[Any]:
    """Returns `ProblemCount`s, with a prompt's several golds merged into one problem where `other` has them as one.

    No earlier release told them apart.
    """
    prompts = {count.problem: prompt for count in counts if (prompt := without_gold(count.problem)) != count.problem}
    if not prompts:
        return counts
    named = {count.problem for count in other}
    return rename_problems(list(counts), {problem: prompt for problem, prompt in prompts.items() if prompt in named})


def upgrade_pass_rate_row(stored: dict[str, Any]) -> dict[str, Any]:
    """Returns a row of an evaluation's pass rates with a `problem` id, and `is_whole_id` to say which kind it is.

    Earlier releases kept only a row's question, so their id leaves out the system message.
    """
    if "problem" in stored:
        return stored | {"is_whole_id": True}
    return stored | {"problem": question_id([{"role": "user", "content": stored["prompt"]}]), "is_whole_id": False}


def require_distinct_questions(folder: Path, pass_rates: Iterable[Mapping[str, Any]], logged_problems: Sized) -> None:
    """Refuses an earlier evaluation whose pass rates merge problems that its log tells apart by the system message."""
    questions = {(row["data_source"], fingerprint(row["prompt"])) for row in pass_rates if row["samples"]}
    if len(questions) < len(logged_problems):
        raise UsageError(
            f"{folder} does not tell apart problems that differ in their system message. "
            "Run its `evaluate` command again, which adds that and draws no sample twice"
        )


def recover_sampling_and_gaps(
    settings: Mapping[str, Any], pass_rates: Iterable[Mapping[str, Any]]
) -> tuple[dict[str, Any], Counter[str]]:
    """Returns the sampling settings and each source's missing samples, which an earlier evaluation's log lacks."""
    missing = Counter[str]()
    for row in pass_rates:
        missing[row["data_source"]] += settings["samples"] - row["samples"]
    return {name: settings[name] for name in ("temperature", "top_p", "top_k", "max_tokens")}, +missing
