"""Brings what earlier releases stored into today's form: checkpoints, run logs and evaluations."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from verl_brorl.record.table import PromptRecord
from verl_brorl.text.identity import Chat, content_digest, question_id

_MODEL_KEY = "actor_rollout_ref.model.path"


def checkpoint_state(stored: dict[str, Any]) -> dict[str, Any]:
    """With every field, empty where it was not recorded. A checkpoint of stock verl has recorded none."""
    state: dict[str, Any] = {"version": 1, "identity": {}, "reference_step": 0, "validation_due": False}
    state |= dict.fromkeys(("sampler", "n", "kl", "data_order", "seeds", "step_figures", "record", "launch", "origin"))
    state |= {"models": {}, "tuning": {}, "is_temporary": False} | stored
    if path := state["identity"].pop(_MODEL_KEY, None):  # a model was known by its path alone
        state["models"] = {_MODEL_KEY: {"path": path, "digest": None}}
    if state["n"]:
        state["tuning"].setdefault("actor_rollout_ref.rollout.n", state["n"])
    return state | {"sampler": state["sampler"] and {"plans": {}} | state["sampler"]}


def record_by_steps(stored: PromptRecord, of_log: PromptRecord) -> PromptRecord:
    """Earlier releases counted a prompt's copies in a step as several visits. The log corrects those that it has."""
    rows = stored.rows
    _, places, in_log = np.intersect1d(rows["problem"], of_log.rows["problem"], return_indices=True)
    old, new = rows[places], of_log.rows[in_log]
    had_copies = (old["samples"] == new["samples"]) & (old["visits"] > new["visits"])
    new["prefix"], new["in_data"] = old["prefix"], old["in_data"]
    # No log says where an expert ended a streak of failures.
    new["streak"] = np.where(new["streak"] < 0, np.maximum(new["streak"], old["streak"]), new["streak"])
    rows[places[had_copies]] = new[had_copies]
    return PromptRecord.of(rows)


def prompt_hash(messages: Chat) -> str:
    """The name of a problem in the logs of earlier releases. New logs note it, so that the two compare."""
    text = json.dumps(list(messages), sort_keys=True, default=content_digest)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def under_problem_ids(counts: list[Any], ids: Mapping[str, str]) -> list[Any]:
    """A validation's `ProblemCount`s, with each `prompt_hash` exchanged for the id that `ids` has for it."""
    if ids.keys().isdisjoint(count.problem for count in counts):
        return counts
    totals: dict[tuple[str, str], tuple[int, int]] = {}
    for count in counts:
        samples, correct = totals.get(key := (count.source, ids.get(count.problem, count.problem)), (0, 0))
        totals[key] = samples + count.samples, correct + count.correct
    return [type(counts[0])(*key, *total) for key, total in totals.items()]


def pass_rate_row(stored: dict[str, Any]) -> dict[str, Any]:
    """Earlier releases kept only a row's question, so its `problem` leaves out the system message."""
    if "problem" in stored:
        return stored | {"is_whole_id": True}
    return stored | {"problem": question_id([{"role": "user", "content": stored["prompt"]}]), "is_whole_id": False}


def evaluation_notes(
    settings: Mapping[str, Any], pass_rates: Iterable[Mapping[str, Any]]
) -> tuple[dict[str, Any], Counter[str]]:
    """What an earlier evaluation's log lacks, from its other files: the sampling, and each source's missing samples."""
    missing = Counter[str]()
    for row in pass_rates:
        missing[row["data_source"]] += settings["samples"] - row["samples"]
    return {name: settings[name] for name in ("temperature", "top_p", "top_k", "max_tokens")}, +missing
