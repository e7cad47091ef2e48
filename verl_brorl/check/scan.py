"""One pass over a training file: the cheap checks on every row, and a sample for the costly ones."""

import random
from array import array
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from verl_brorl.errors import UsageError
from verl_brorl.files.reading import Record, read_verl_rows
from verl_brorl.prepare.answers import gold_defect, lacks_options
from verl_brorl.prepare.layout import VERL_GOLD
from verl_brorl.prepare.selection import Fingerprints
from verl_brorl.rewards.routing import find_domain, find_scorer
from verl_brorl.rewards.scoring import require_scorable
from verl_brorl.rewards.spec import RewardSpec
from verl_brorl.text.cells import cell, has_column
from verl_brorl.text.prompts import Message, is_chat, message_text, with_question
from verl_brorl.text.terminal import Table, Tally
from verl_brorl.text.traces import are_log_probs, read_log_probs, read_traces
from verl_brorl.text.turns import Trace, Turns

_KEYS = "actor_rollout_ref.rollout"
_VERLS_PARALLEL_CALLS, _VERLS_OUTPUT_LENGTH = 1, 256
FEWEST_ROWS, _MOST_SOURCES = 3, 128  # on which cheats are tried


@dataclass
class CheckReport:
    errors: list[str] = field(default_factory=list)  # training would crash or learn nothing
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    example: dict[str, str] = field(default_factory=dict)  # one expert row as it will be tokenised
    cheats: Table | None = None


def format_tally(tally: Tally, out_of: int, unit: str = "rows") -> list[str]:
    """Returns a line for each reason in the tally, such as "3 of 100 rows: the gold is missing"."""
    return [f"{count:,} of {out_of:,} {unit}: {reason}" for count, reason in tally]


@dataclass
class ToolUse:
    """What a file's traces ask of the agent loop. `check` knows no run's settings, so it names those that they need."""

    traces: int = 0
    with_tools: int = 0
    without_agent: int = 0
    most_steps: int = 0
    most_parallel: int = 0
    longest_output: int = 0
    skipped: Tally = field(default_factory=Tally)

    def add(self, place: str, row: Record, traces: list[Trace]) -> None:
        """Counts one row's traces, and updates the most turns, parallel calls and tool output that any has."""
        self.traces += sum(map(bool, traces))
        for trace in (trace for trace in traces if isinstance(trace, Turns)):
            if flaw := trace.flaw or _tool_mismatch(row, trace):
                self.skipped.add(f"{flaw}, so training will skip it", place)
                continue
            self.with_tools += 1
            self.without_agent += not row.get("agent_name")
            self.most_steps = max(self.most_steps, len(trace.steps))
            for step in trace.steps:
                self.most_parallel = max(self.most_parallel, len(step.outputs))
                self.longest_output = max(self.longest_output, *map(len, step.outputs))

    def add_to_report(self, report: CheckReport) -> None:
        """Adds to the report the multi-turn settings that the traces need, and the traces that training would skip."""
        report.warnings += format_tally(self.skipped, self.traces, "traces")
        if not self.with_tools:
            return
        report.notes.append(
            f"{self.with_tools:,} traces call tools, whose output is not trained on. In {_KEYS}.multi_turn they need "
            f"those tools, the model's format, and any limits to be at least max_user_turns={self.most_steps} and "
            f"max_assistant_turns={self.most_steps + 1}"
        )
        if self.without_agent:
            report.warnings.append(
                f"{self.without_agent:,} traces call tools, but their rows have no agent_name. Training will skip "
                f"them unless you set {_KEYS}.agent.default_agent_loop=tool_agent"
            )
        if self.most_parallel > _VERLS_PARALLEL_CALLS:
            report.warnings.append(
                f"training will skip traces with parallel calls unless you set "
                f"{_KEYS}.multi_turn.max_parallel_calls={self.most_parallel}"
            )
        if self.longest_output > _VERLS_OUTPUT_LENGTH:
            report.warnings.append(
                f"training will cut tool output that the expert saw whole, unless you set "
                f"{_KEYS}.multi_turn.max_tool_response_length={self.longest_output}"
            )


def _tool_mismatch(row: Record, trace: Turns) -> str | None:
    """Returns why a trace's tool calls cannot be replayed for its row, or None if they can."""
    if row.get("agent_name") == "single_turn_agent":
        return "it calls tools, but its row goes to single_turn_agent"
    selection = (row.get("extra_info") or {}).get("tool_selection")
    if selection and any(call.name not in selection for step in trace.steps for call in step.calls):
        return "it calls a tool that its row's tool_selection leaves out"
    if any(0 < len(step.calls) < len(step.outputs) for step in trace.steps):
        return "a turn has more tool outputs than calls"
    return None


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

    @property
    def for_reward(self) -> dict[str, Any]:
        """Returns the `extra_info` that the reward gets, which includes the question."""
        return with_question(self.extra_info, self.messages)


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
    first_rows: dict[str, list[Example]] = field(default_factory=dict)  # by source, as the sample may miss a rare one
    has_more_sources: bool = False

    def keep_if_among_first(self, example: Example) -> None:
        """Keeps the example if it is among its data source's first few rows, for a bounded number of sources."""
        if example.data_source not in self.first_rows and len(self.first_rows) == _MOST_SOURCES:
            self.has_more_sources = True
        elif len(rows := self.first_rows.setdefault(example.data_source, [])) < FEWEST_ROWS:
            rows.append(example)


def scan(
    path: str,
    prompt_key: str,
    expert_key: str,
    sample_size: int,
    reward_kwargs: Mapping[str, Any] | None = None,
    log_probs_key: str | None = None,
) -> Scan:
    """Reads a training file once, counts its faulty rows, and samples some for the slow checks.

    Without `reward_kwargs`, no gold is judged.
    """
    result, rng = Scan(), random.Random(0)
    refusals: dict[str, str] = {}  # by data source; asking a missing sandbox again for each row would be slow
    for place, row in read_verl_rows(path):
        result.rows += 1
        result.columns.update(dict.fromkeys(row))
        result.columns.update(
            {key: None for key in (VERL_GOLD, expert_key, log_probs_key or "") if has_column(row, key)}
        )
        try:
            example = _parse_row(result.rows, place, row, prompt_key, expert_key, log_probs_key)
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
        if verify and (refusal := refusals.get(example.data_source) or _why_unscorable(example, reward_kwargs or {})):
            refusals[example.data_source] = refusal
            result.unscorable.add(refusal, place)
        if domain and (verify or example.gold is None) and (reason := gold_defect(example.gold, domain)):
            result.without_gold.add(f"the gold is {reason}", f"{place}: {str(example.gold)[:30]!r}")
            continue
        if lacks_options(" ".join(map(message_text, example.messages)), example.gold):
            result.without_options.add("the gold is a letter, but the prompt lists no options", place)
        result.sampled_from += 1
        result.keep_if_among_first(example)
        if len(result.sample) < sample_size or not sample_size:
            result.sample.append(example)
        elif (slot := rng.randrange(result.sampled_from)) < sample_size:  # reservoir sampling
            result.sample[slot] = example
    result.sample.sort(key=lambda example: example.number)
    return result


def domain_of(example: Example, reward_kwargs: Mapping[str, Any]) -> RewardSpec | None:
    """Returns the built-in reward domain that judges the example.

    It is None where a user's scorer does, since only that scorer knows what a gold may be.
    """
    scorer = find_scorer(example.data_source, reward_kwargs.get("scorers"))
    return None if callable(scorer) else scorer or find_domain(example.data_source, example.gold)


def _why_unscorable(example: Example, reward_kwargs: Mapping[str, Any]) -> str | None:
    """Returns why the reward cannot score the example, or None if it can."""
    try:
        require_scorable(example.data_source, example.gold, **reward_kwargs)
    except UsageError as error:
        return str(error)
    return None


def _parse_row(
    number: int, place: str, row: Record, prompt_key: str, expert_key: str, log_probs_key: str | None
) -> Example:
    """Reads a row's prompt, gold, traces and log-probabilities. Raises `UsageError` if it is not in verl's format."""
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
