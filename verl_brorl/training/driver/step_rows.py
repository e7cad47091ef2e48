"""The rows of one step, which its metrics, dump and examples need after their tokens have left TransferQueue."""

from collections.abc import Sequence
from typing import Any

from verl_brorl.files.transcripts import Example, pick
from verl_brorl.rows import TRAIN, TrainRow
from verl_brorl.training import store

_NO_ADVANTAGE = 1e-9
_DUMPED_FIELDS = ("is_expert", "is_later", "prefix_len", "correct", "advantage", "weight")


class StepRows:
    def __init__(self, tokenizer: Any, keeps_transcripts: bool) -> None:
        self._tokenizer, self._keeps_transcripts = tokenizer, keeps_transcripts
        self.rows: list[TrainRow] = []
        self.examples: list[Example] = []  # of the latest update, for `report`
        self._transcripts: list[store.Transcript] = []

    def clear(self) -> None:
        self.rows, self._transcripts = [], []

    def add(self, rows: Sequence[TrainRow]) -> None:
        """Keeps an update's rows, and decodes a few examples, or every row if the step is to be dumped."""
        self.rows += rows
        if self._keeps_transcripts:
            self._transcripts += store.read_transcripts(rows, TRAIN, self._tokenizer)
        rollouts = (row for row in rows if row.is_rollout and row.is_final and not row.prefix_len)
        picked = pick(rollouts, lambda row: (row.correct, row.uid))
        texts = zip(picked, store.read_transcripts(picked, TRAIN, self._tokenizer), strict=True)
        self.examples = [Example.truncated(row.correct, row.score, text.prompt, text.response) for row, text in texts]

    @property
    def any_row_is_trained(self) -> bool:
        return any(row.weight for row in self.rows)

    @property
    def any_trained_row_has_advantage(self) -> bool:
        return any(row.weight and abs(row.advantage) > _NO_ADVANTAGE for row in self.rows)

    def dump_arguments(self) -> tuple[Any, ...]:
        """Returns the prompts, responses, golds, scores and further columns, as verl's dump takes them."""
        columns = {"uid": [row.key for row in self.rows]}
        columns |= {name: [getattr(row, name) for row in self.rows] for name in _DUMPED_FIELDS}
        prompts, responses, golds = zip(*self._transcripts, strict=True)
        return prompts, responses, golds, [row.score for row in self.rows], columns
