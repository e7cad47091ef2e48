"""One pass over a training file: the cheap checks on every row, and a sample for the costly ones."""

import random
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from verl_brorl.data.answers import fault
from verl_brorl.data.layout import VERL_GOLD
from verl_brorl.data.prompts import Message, fingerprint, is_chat, problem_text
from verl_brorl.data.read import ReadOptions, open_records, with_progress
from verl_brorl.data.records import Record
from verl_brorl.data.tally import Tally
from verl_brorl.dataset_columns import cell, has_column
from verl_brorl.errors import UsageError
from verl_brorl.rewards.domains import spec_of
from verl_brorl.rollout.traces import read_traces

VERL_SUFFIXES = (".parquet", ".json", ".jsonl")


@dataclass(frozen=True)
class Example:
    number: int
    place: str
    data_source: str
    messages: list[Message]
    gold: Any
    traces: list[str]


@dataclass
class Scan:
    rows: int = 0
    rows_with_expert: int = 0
    columns: dict[str, None] = field(default_factory=dict)
    broken: Tally = field(default_factory=Tally)  # rows on which training would crash
    without_gold: Tally = field(default_factory=Tally)
    # Fingerprints, one for each row that is not broken.
    problems: array = field(default_factory=lambda: array("Q"))
    golds: array = field(default_factory=lambda: array("Q"))
    # Drawn evenly from the rows that have a gold.
    sample: list[Example] = field(default_factory=list)
    sampled_from: int = 0


def scan(path: str, prompt_key: str, expert_key: str, sample_size: int, verify: bool) -> Scan:
    result, rng = Scan(), random.Random(0)
    for place, row in _rows(path):
        result.rows += 1
        result.columns.update(dict.fromkeys(row))
        result.columns.update({key: None for key in (VERL_GOLD, expert_key) if has_column(row, key)})
        try:
            example = _example(result.rows, place, row, prompt_key, expert_key)
        except UsageError as error:
            result.broken.add(str(error), place)
            continue
        result.rows_with_expert += any(example.traces)
        result.problems.append(fingerprint(problem_text(example.messages)))
        result.golds.append(fingerprint(str(example.gold)))
        if (verify or example.gold is None) and (reason := fault(example.gold, spec_of(example.data_source))):
            result.without_gold.add(f"the gold is {reason}", f"{place}: {str(example.gold)[:30]!r}")
            continue
        result.sampled_from += 1
        if len(result.sample) < sample_size or not sample_size:
            result.sample.append(example)
        elif (slot := rng.randrange(result.sampled_from)) < sample_size:  # reservoir sampling
            result.sample[slot] = example
    result.sample.sort(key=lambda example: example.number)
    return result


def _rows(path: str) -> Iterator[tuple[str, Record]]:
    if not Path(path).expanduser().is_file():
        raise UsageError(f"there is no file {path}")
    if not path.endswith(VERL_SUFFIXES):
        raise UsageError(f"verl reads only {', '.join(VERL_SUFFIXES)} files. Convert {path} with `verl-brorl prepare`")
    with open_records(path, ReadOptions()) as records:
        yield from with_progress(records, "Reading")


def _example(number: int, place: str, row: Record, prompt_key: str, expert_key: str) -> Example:
    messages, reward_model = row.get(prompt_key), row.get("reward_model")
    if not messages or not is_chat(messages):
        raise UsageError(f"{prompt_key} is not a list of messages with a role and a content")
    if row.get("data_source") is None:
        raise UsageError("data_source is null")
    if not isinstance(reward_model, dict):
        raise UsageError("reward_model does not hold a ground_truth")
    if not isinstance(row.get("extra_info"), dict | None):
        raise UsageError("extra_info is not a set of named fields")
    gold = reward_model.get("ground_truth")
    return Example(number, place, row["data_source"], messages, gold, read_traces(cell(row, expert_key)))
