"""The traces that `--traces-from` gives: an evaluation's right responses, or the successes that a run has kept."""

import json
import sqlite3
from pathlib import Path
from typing import Any, NamedTuple

from verl_brorl.errors import UsageError
from verl_brorl.files.evaluations import Evaluated, read_settings
from verl_brorl.files.reading import Record
from verl_brorl.prepare.layout import LOG_PROBS_COLUMN
from verl_brorl.prepare.options import Tallies
from verl_brorl.prepare.runs import KeptSuccesses, is_training_folder
from verl_brorl.text.chat_tokens import ChatTokens, ModelOptions
from verl_brorl.text.prompts import Message

_SPARES = 8  # a sampled text does not always split into the tokens that were sampled, so others are kept to try


class TeachersTrace(NamedTuple):
    text: str
    log_probs: list[float] | None


class Teacher:
    """Looks up a row's traces among the right responses of an evaluation or a run."""

    def __init__(self, folder: Path, count: int, student: ModelOptions | None, tallies: Tallies) -> None:
        self._count, self._tallies = count, tallies
        self._source: Evaluated | KeptSuccesses
        if is_training_folder(folder):
            self._source = KeptSuccesses(folder, tallies)
            if student and not self._source.has_log_probs:
                raise UsageError(f"--model is for aligning log-probabilities, but {folder} has kept none. Leave it out")
            self._student = ChatTokens(student) if student else None  # a run does not name its tokenizer
            self._taken_message = "traces taken from the run, which keeps at most one for a problem"
            self.no_trace_message = (
                "rows for which the run has kept no success, as it keeps only rare ones, left as they were"
            )
        else:
            self._student = self._load_student_tokenizer(student, read_settings(folder))
            self._source = Evaluated(folder)
            self._taken_message = "traces taken from the teacher"
            self.no_trace_message = "rows for which the teacher has no right response, left as they were"
        self._database = sqlite3.connect("")  # on disk, and gone when it is closed
        self._database.execute("CREATE TABLE found (problem TEXT, text BLOB, tokens TEXT)")
        self._database.execute("CREATE INDEX by_problem ON found (problem)")
        for key, response in self._source.right_responses(count + _SPARES):
            tokens = json.dumps([response.get("token_ids"), response.get("log_probs")])
            self._database.execute("INSERT INTO found VALUES (?, ?, ?)", (key, response["response"], tokens))

    def _load_student_tokenizer(self, student: ModelOptions | None, settings: dict[str, Any]) -> ChatTokens | None:
        """Returns the student's tokenizer for aligning log-probabilities, or None if the evaluation has none.

        Without --model, the student is taken to have the teacher's tokenizer.
        """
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

    def find_traces(self, row: Record, prompts: list[list[Message]]) -> list[TeachersTrace]:
        """Returns the teacher's first distinct right responses to the row, those with log-probabilities first."""
        found: dict[str, list[float] | None] = {}
        query = "SELECT text, tokens FROM found WHERE problem = ? ORDER BY rowid"
        for text, tokens in self._database.execute(query, (self._source.key(row, prompts),)):
            if "</think>" in text and "<think>" not in text:  # the teacher's template wrote it
                text = f"<think>\n{text}"
            found[text] = found.get(text) or self._aligned_log_probs(row["prompt"], text, *json.loads(tokens))
        traces = sorted(map(TeachersTrace._make, found.items()), key=lambda trace: trace.log_probs is None)
        traces = traces[: self._count]
        self._tallies.changed.add(self._taken_message, count=len(traces))
        if self._student:
            unaligned = sum(trace.log_probs is None for trace in traces)
            self._tallies.changed.add(
                f"of them with log-probabilities in {LOG_PROBS_COLUMN}", count=len(traces) - unaligned
            )
            self._tallies.warnings.add(
                "traces have no log-probabilities, since their tokens are not the student's", count=unaligned
            )
        return traces

    def _aligned_log_probs(
        self, prompt: list[Message], text: str, token_ids: list[int] | None, log_probs: list[float] | None
    ) -> list[float] | None:
        """Returns the teacher's log-probabilities if the student splits the text into the same tokens, or else None."""
        if not (self._student and token_ids and log_probs and len(token_ids) == len(log_probs)):
            return None
        ours = self._student.encoder.encode(self._student.prompt_ids(prompt), text)
        return log_probs if ours[:-1] == token_ids[:-1] else None  # each may end its turn with a token of its own

    def close(self) -> None:
        self._database.close()
