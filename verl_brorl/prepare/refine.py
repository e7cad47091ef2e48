"""What `prepare` does with converted rows: it picks some, gives them a teacher's traces, or shapes them for SFT."""

from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from verl_brorl.errors import UsageError
from verl_brorl.files.dumps import ONLY_FOR_DUMPS, dump_folders
from verl_brorl.files.evaluations import Evaluated
from verl_brorl.files.reading import Record
from verl_brorl.prepare.convert import SOURCE_SYSTEM
from verl_brorl.prepare.layout import LOG_PROBS_COLUMN
from verl_brorl.prepare.options import Tallies
from verl_brorl.prepare.runs import DumpedRates, TrainedRates, is_training_folder
from verl_brorl.prepare.spool import MESSAGES
from verl_brorl.prepare.teachers import Teacher
from verl_brorl.text.chat_tokens import ModelOptions
from verl_brorl.text.prompts import Message, message_text, with_system
from verl_brorl.text.turns import as_messages, read_calls, read_messages

SFT_COLUMNS = ("tools", "images", "videos")  # those that verl's supervised trainer reads
_CHATS = ("prompt", "target")
_FUNCTION = pa.struct([("name", pa.string()), ("arguments", pa.string())])
_CALLS = pa.list_(pa.struct([("type", pa.string()), ("function", _FUNCTION)]))
_WITH_CALLS = pa.list_(pa.struct([*MESSAGES.value_type, ("tool_calls", _CALLS)]))


@dataclass(frozen=True)
class Refinements:
    ability: str | None = None
    pass_rates: Path | None = None
    min_pass_rate: float = 0.0
    max_pass_rate: float = 1.0
    right_at: float | None = None
    traces_from: Path | None = None
    experts: int = 1
    student: ModelOptions | None = None
    for_sft: bool = False


class Refiner:
    """Filters converted rows by ability and pass rate, and gives them a teacher's traces."""

    def __init__(self, wanted: Refinements, tallies: Tallies) -> None:
        self._wanted, self._tallies = wanted, tallies
        self._rates: Evaluated | TrainedRates | None = None
        folder = wanted.pass_rates
        if folder and (dumped := dump_folders(folder)):
            self._rates = DumpedRates(dumped, wanted.right_at, tallies)
        elif wanted.right_at is not None:
            raise UsageError(ONLY_FOR_DUMPS)
        elif folder:
            self._rates = TrainedRates(folder, tallies) if is_training_folder(folder) else Evaluated(folder)
        self._teacher = wanted.traces_from and Teacher(wanted.traces_from, wanted.experts, wanted.student, tallies)

    def refine(self, row: Record) -> Record | None:
        """Returns the row with any teacher's traces added, or None if a filter drops it, which the tallies count."""
        place = f"{row['data_source']} {row['extra_info']['index']}"
        prompts = [row["prompt"]]
        if (system := row.pop(SOURCE_SYSTEM, None)) is not None:  # it may have been evaluated before --system
            prompts.append(system + with_system(row["prompt"], ""))
        if reason := self._reason_to_drop(row, prompts):
            self._tallies.dropped.add(reason, place)
            return None
        if self._teacher and (traces := self._teacher.find_traces(row, prompts)):
            log_probs = [trace.log_probs for trace in traces]
            row["target"] = [{"role": "assistant", "content": trace.text} for trace in traces]
            if any(log_probs) or LOG_PROBS_COLUMN in row:
                row[LOG_PROBS_COLUMN] = log_probs if any(log_probs) else None
        elif self._teacher:
            self._tallies.changed.add(self._teacher.no_trace_message, place)
        if self._wanted.for_sft and not row["target"]:
            self._tallies.dropped.add("no trace to train on", place)
            return None
        return row

    def _reason_to_drop(self, row: Record, prompts: list[list[Message]]) -> str | None:
        """Returns why the filters on ability and pass rate drop the row, or None if they keep it."""
        wanted = self._wanted
        if wanted.ability and str(row.get("ability")).lower() != wanted.ability.lower():
            return f"the ability is {row.get('ability')}"
        if self._rates is None:
            return None
        if (key := self._rates.key(row, prompts)) is None:
            return (
                "the prompt was not evaluated" if isinstance(self._rates, Evaluated) else self._rates.NOT_FOUND_MESSAGE
            )
        if (rate := self._rates.pass_rate(key)) < wanted.min_pass_rate:
            return f"the pass rate is below {wanted.min_pass_rate:g}"
        return f"the pass rate is above {wanted.max_pass_rate:g}" if rate > wanted.max_pass_rate else None

    def close(self) -> None:
        if self._teacher:
            self._teacher.close()


def as_conversations(table: pa.Table) -> pa.Table:
    """Returns a table with one row of `messages` for each trace, as verl's supervised trainer reads it."""
    others = [name for name in SFT_COLUMNS if name in table.column_names]
    rows = [
        row | {"messages": [*map(_as_text_message, row["prompt"]), *as_messages(trace)]}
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


def _as_text_message(message: Message) -> Message:
    """Returns a chat message with its content as plain text, and its tool calls in one form."""
    calls = [call.as_message_part() for call in read_calls(message)]
    return {"role": message["role"], "content": message_text(message), "tool_calls": calls or None}
