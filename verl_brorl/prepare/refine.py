"""What `prepare` does with converted rows: it picks some, gives them a teacher's traces, or shapes them for SFT."""

import json
import sqlite3
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from verl_brorl.errors import UsageError
from verl_brorl.files.evaluations import Evaluated, read_settings
from verl_brorl.files.reading import Record
from verl_brorl.prepare.convert import SOURCE_SYSTEM
from verl_brorl.prepare.layout import LOG_PROBS_COLUMN
from verl_brorl.prepare.options import Tallies
from verl_brorl.prepare.spool import MESSAGES
from verl_brorl.text.chat_tokens import ChatTokens, ModelOptions
from verl_brorl.text.prompts import Message, message_text, with_system
from verl_brorl.text.turns import as_messages, read_calls, read_messages

_SPARES = 8  # a sampled text does not always split into the tokens that were sampled, so others are kept to try

SFT_COLUMNS = ("tools", "images", "videos")  # those that verl's supervised trainer reads
_CHATS = ("prompt", "target")
_FUNCTION = pa.struct([("name", pa.string()), ("arguments", pa.string())])
_CALLS = pa.list_(pa.struct([("type", pa.string()), ("function", _FUNCTION)]))
_WITH_CALLS = pa.list_(pa.struct([*MESSAGES.value_type, ("tool_calls", _CALLS)]))


class TeachersTrace(NamedTuple):
    text: str
    log_probs: list[float] | None


class Teacher:
    def __init__(self, folder: Path, count: int, student: ModelOptions | None, tallies: Tallies) -> None:
        self._count, self._tallies = count, tallies
        self._student = self._tokens_of(student, read_settings(folder))
        self._found = sqlite3.connect("")  # on disk, and gone when it is closed
        self._found.execute("CREATE TABLE found (problem TEXT, text BLOB, tokens TEXT)")
        self._found.execute("CREATE INDEX by_problem ON found (problem)")
        self._evaluated = Evaluated(folder)
        for key, response in self._evaluated.right_responses(count + _SPARES):
            tokens = json.dumps([response.get("token_ids"), response.get("log_probs")])
            self._found.execute("INSERT INTO found VALUES (?, ?, ?)", (key, response["response"], tokens))

    def _tokens_of(self, student: ModelOptions | None, settings: dict[str, Any]) -> ChatTokens | None:
        if not settings["log_probs"]:
            if student:
                raise UsageError("--model is for aligning log-probabilities, but `evaluate` ran without --log-probs")
            return None
        if student:
            return ChatTokens(student)
        try:
            tokens = ChatTokens(ModelOptions(**settings["tokenizer"] | {"trust_remote_code": False}))
        except UsageError as error:
            raise UsageError(f"{error}. Name the student with --model") from error
        self._tallies.changed.add("student taken to have the teacher's tokenizer and template; see --model")
        return tokens

    def traces(self, row: Record, prompts: list[list[Message]]) -> list[TeachersTrace]:
        """The first distinct ones, and among them first those whose tokens are the student's."""
        found: dict[str, list[float] | None] = {}
        query = "SELECT text, tokens FROM found WHERE problem = ? ORDER BY rowid"
        for text, tokens in self._found.execute(query, (self._evaluated.key(row, prompts),)):
            if "</think>" in text and "<think>" not in text:  # the teacher's template wrote it
                text = f"<think>\n{text}"
            found[text] = found.get(text) or self._aligned(row["prompt"], text, *json.loads(tokens))
        traces = sorted(map(TeachersTrace._make, found.items()), key=lambda trace: trace.log_probs is None)[
            : self._count
        ]
        self._tallies.changed.add("traces taken from the teacher", count=len(traces))
        if self._student:
            unaligned = sum(trace.log_probs is None for trace in traces)
            self._tallies.changed.add(
                f"of them with log-probabilities in {LOG_PROBS_COLUMN}", count=len(traces) - unaligned
            )
            self._tallies.warnings.add(
                "traces have no log-probabilities, since their tokens are not the student's", count=unaligned
            )
        return traces

    def _aligned(
        self, prompt: list[Message], text: str, token_ids: list[int] | None, log_probs: list[float] | None
    ) -> list[float] | None:
        if not (self._student and token_ids and log_probs and len(token_ids) == len(log_probs)):
            return None
        ours = self._student.encoder.encode(self._student.prompt_ids(prompt), text)
        return log_probs if ours[:-1] == token_ids[:-1] else None  # each may end its turn with a token of its own

    def close(self) -> None:
        self._found.close()


@dataclass(frozen=True)
class Refinements:
    ability: str | None = None
    pass_rates: Path | None = None
    min_pass_rate: float = 0.0
    max_pass_rate: float = 1.0
    traces_from: Path | None = None
    experts: int = 1
    student: ModelOptions | None = None
    for_sft: bool = False


class Refiner:
    def __init__(self, wanted: Refinements, tallies: Tallies) -> None:
        self._wanted, self._tallies = wanted, tallies
        self._rates = None if wanted.pass_rates is None else Evaluated(wanted.pass_rates)
        self._teacher = wanted.traces_from and Teacher(wanted.traces_from, wanted.experts, wanted.student, tallies)

    def refine(self, row: Record) -> Record | None:
        """None for a row that is dropped and counted."""
        place = f"{row['data_source']} {row['extra_info']['index']}"
        prompts = [row["prompt"]]
        if (system := row.pop(SOURCE_SYSTEM, None)) is not None:  # it may have been evaluated before --system
            prompts.append(system + with_system(row["prompt"], ""))
        if reason := self._why_not(row, prompts):
            self._tallies.dropped.add(reason, place)
            return None
        if self._teacher and (traces := self._teacher.traces(row, prompts)):
            log_probs = [trace.log_probs for trace in traces]
            row["target"] = [{"role": "assistant", "content": trace.text} for trace in traces]
            if any(log_probs) or LOG_PROBS_COLUMN in row:
                row[LOG_PROBS_COLUMN] = log_probs if any(log_probs) else None
        elif self._teacher:
            self._tallies.changed.add("rows for which the teacher has no right response, left as they were", place)
        if self._wanted.for_sft and not row["target"]:
            self._tallies.dropped.add("no trace to train on", place)
            return None
        return row

    def _why_not(self, row: Record, prompts: list[list[Message]]) -> str | None:
        wanted = self._wanted
        if wanted.ability and str(row.get("ability")).lower() != wanted.ability.lower():
            return f"the ability is {row.get('ability')}"
        if self._rates is None:
            return None
        if (key := self._rates.key(row, prompts)) is None:
            return "the prompt was not evaluated"
        if (rate := self._rates.pass_rate(key)) < wanted.min_pass_rate:
            return f"the pass rate is below {wanted.min_pass_rate:g}"
        return f"the pass rate is above {wanted.max_pass_rate:g}" if rate > wanted.max_pass_rate else None

    def close(self) -> None:
        if self._teacher:
            self._teacher.close()


def as_conversations(table: pa.Table) -> pa.Table:
    """A row for each trace, as verl's supervised trainer reads it."""
    others = [name for name in SFT_COLUMNS if name in table.column_names]
    rows = [
        row | {"messages": [*map(_as_text, row["prompt"]), *as_messages(trace)]}
        for row in table.select(["data_source", "prompt", "target", *others]).to_pylist()
        for trace in read_messages(row["target"])
        if trace
    ]
    calls = any(table.schema.field(name).type.value_type.get_field_index("tool_calls") >= 0 for name in _CHATS)
    fields = [
        ("data_source", pa.string()),
        ("messages", _WITH_CALLS if calls else MESSAGES),
        *table.select(others).schema,
    ]
    return pa.Table.from_pylist(rows, pa.schema(fields))


def _as_text(message: Message) -> Message:
    calls = [call.as_message_part() for call in read_calls(message)]
    return {"role": message["role"], "content": message_text(message), "tool_calls": calls or None}
