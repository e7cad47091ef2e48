"""One pass over a training file: the cheap checks on every row, and a sample for the costly ones."""

import random
from array import array
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from verl_brorl.data.answers import fault
from verl_brorl.data.choices import lacks_options
from verl_brorl.data.layout import VERL_GOLD
from verl_brorl.data.prompts import Message, is_chat, message_text
from verl_brorl.data.read import ReadOptions, open_records, with_progress
from verl_brorl.data.records import Record
from verl_brorl.data.selection import Fingerprints
from verl_brorl.data.tally import Tally
from verl_brorl.data.tool_use import ToolUse
from verl_brorl.dataset_columns import cell, has_column
from verl_brorl.errors import UsageError
from verl_brorl.rewards.domains import spec_of
from verl_brorl.rewards.scorers import find_scorer
from verl_brorl.rewards.scoring import require_scorable
from verl_brorl.rewards.spec import RewardSpec
from verl_brorl.rollout.traces import are_log_probs, read_log_probs, read_traces
from verl_brorl.rollout.turns import Trace

VERL_SUFFIXES = (".parquet", ".json", ".jsonl")


@dataclass(frozen=True)
class Example:
    number: int
    place: str
    data_source: str
    messages: list[Message]
    gold: Any
    extra_info: dict[str, Any] | None
    traces: list[Trace]
    log_probs: list[Any]  # for each trace, a teacher's or None


@dataclass
class Scan:
    rows: int = 0
    rows_with_expert: int = 0
    traces_with_log_probs: int = 0
    bad_log_probs: Tally = field(default_factory=Tally)
    tool_use: ToolUse = field(default_factory=ToolUse)
    columns: dict[str, None] = field(default_factory=dict)
    broken: Tally = field(default_factory=Tally)  # rows on which training would crash
    unscorable: Tally = field(default_factory=Tally)  # rows for which the launch would refuse
    without_gold: Tally = field(default_factory=Tally)
    without_options: Tally = field(default_factory=Tally)
    problems: Fingerprints = field(default_factory=Fingerprints)  # of the rows that are not broken
    # Drawn evenly from the rows that have a gold.
    sample: list[Example] = field(default_factory=list)
    sampled_from: int = 0


def scan(
    path: str,
    prompt_key: str,
    expert_key: str,
    sample_size: int,
    reward_kwargs: Mapping[str, Any] | None = None,
    log_probs_key: str | None = None,
) -> Scan:
    """Without `reward_kwargs`, no gold is judged."""
    result, rng = Scan(), random.Random(0)
    refusals: dict[str, str] = {}  # by data source; asking a missing sandbox again for each row would be slow
    for place, row in verl_rows(path):
        result.rows += 1
        result.columns.update(dict.fromkeys(row))
        result.columns.update(
            {key: None for key in (VERL_GOLD, expert_key, log_probs_key or "") if has_column(row, key)}
        )
        try:
            example = _example(result.rows, place, row, prompt_key, expert_key, log_probs_key)
        except UsageError as error:
            result.broken.add(str(error), place)
            continue
        result.rows_with_expert += any(example.traces)
        result.tool_use.add(place, row, example.traces)
        for values in (values for values in example.log_probs if values is not None):
            result.traces_with_log_probs += 1
            if not are_log_probs(values):
                result.bad_log_probs.add("a log-probability is above 0 or NaN, so training will skip it", place)
        result.problems.add(example.messages, row, example.gold)
        verify, domain = reward_kwargs is not None, domain_of(example, reward_kwargs or {})
        if verify and (refusal := refusals.get(example.data_source) or _refusal(example, reward_kwargs or {})):
            refusals[example.data_source] = refusal
            result.unscorable.add(refusal, place)
        if domain and (verify or example.gold is None) and (reason := fault(example.gold, domain)):
            result.without_gold.add(f"the gold is {reason}", f"{place}: {str(example.gold)[:30]!r}")
            continue
        if lacks_options(" ".join(map(message_text, example.messages)), example.gold):
            result.without_options.add("the gold is a letter, but the prompt lists no options", place)
        result.sampled_from += 1
        if len(result.sample) < sample_size or not sample_size:
            result.sample.append(example)
        elif (slot := rng.randrange(result.sampled_from)) < sample_size:  # reservoir sampling
            result.sample[slot] = example
    result.sample.sort(key=lambda example: example.number)
    return result


def domain_of(example: Example, reward_kwargs: Mapping[str, Any]) -> RewardSpec | None:
    """None where a scorer judges it, since only that scorer knows what a gold may be."""
    scorer = find_scorer(example.data_source, reward_kwargs.get("scorers"))
    return None if callable(scorer) else scorer or spec_of(example.data_source, example.gold)


def _refusal(example: Example, reward_kwargs: Mapping[str, Any]) -> str | None:
    try:
        require_scorable(example.data_source, example.gold, **reward_kwargs)
    except UsageError as error:
        return str(error)
    return None


def verl_rows(path: str, progress: bool = True) -> Iterator[tuple[str, Record]]:
    if not Path(path).expanduser().is_file():
        raise UsageError(f"there is no file {path}")
    if not path.endswith(VERL_SUFFIXES):
        raise UsageError(f"verl reads only {', '.join(VERL_SUFFIXES)} files. Convert {path} with `verl-brorl prepare`")
    with open_records(path, ReadOptions()) as records:
        yield from with_progress(records, "Reading") if progress else records.rows


def _example(
    number: int, place: str, row: Record, prompt_key: str, expert_key: str, log_probs_key: str | None
) -> Example:
    messages, reward_model = row.get(prompt_key), row.get("reward_model")
    if not messages or not is_chat(messages):
        raise UsageError(f"{prompt_key} is not a list of messages with a role and a content")
    if row.get("data_source") is None:
        raise UsageError("data_source is null")
    if not isinstance(reward_model, dict):
        raise UsageError("reward_model does not hold a ground_truth")
    if not isinstance(row.get("extra_info"), dict | None):
        raise UsageError("extra_info is not a set of named fields")
    gold, traces = reward_model.get("ground_truth"), read_traces(cell(row, expert_key), messages)
    try:
        log_probs = read_log_probs(cell(row, log_probs_key)) if log_probs_key else []
        arrays = [None if values is None else array("d", values) for values in log_probs]
    except TypeError as error:
        raise UsageError(f"{log_probs_key} is not a list of numbers, or one such list for each trace") from error
    return Example(number, place, str(row["data_source"]), messages, gold, row.get("extra_info"), traces, arrays)
