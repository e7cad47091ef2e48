"""Which rows go to which file, decided from a few fingerprints a row."""

from array import array
from typing import Any

import numpy as np

from verl_brorl.errors import UsageError
from verl_brorl.files.reading import Record
from verl_brorl.text.identity import gold_id, has_several_golds, problem_id, question_id
from verl_brorl.text.prompts import Message


class Fingerprints:
    """Three 64-bit hashes for each row: of its problem, of its question without the system message, and of its gold."""

    def __init__(self) -> None:
        self._values = array("Q")

    def add(self, messages: list[Message], row: Record, gold: Any) -> None:
        """Stores the hashes of one row's problem, question and gold."""
        problem = problem_id(messages, row)
        question = question_id(messages, row) if any(each["role"] == "system" for each in messages) else problem
        self._values.extend(int(each, 16) for each in (problem, question, gold_id(gold)))

    def __len__(self) -> int:
        return len(self._values) // 3

    def columns(self) -> np.ndarray:
        """Returns three arrays with an entry for each row: the hashes of problems, of questions and of golds."""
        return np.frombuffer(self._values, dtype=np.uint64).reshape(-1, 3).T


def deduplication_mask(problems: np.ndarray, has_expert: np.ndarray) -> np.ndarray:
    """Returns a mask of one row for each problem: its first with an expert's trace, or else its first."""
    order = np.argsort(~has_expert, kind="stable")
    _, first = np.unique(problems[order], return_index=True)
    mask = np.zeros(len(problems), dtype=bool)
    mask[order[first]] = True
    return mask


def leak_groups(problems: np.ndarray, questions: np.ndarray, golds: np.ndarray) -> np.ndarray:
    """Returns a group id for each row, such that a group split between training and validation would leak answers.

    A question that has one gold under every system message gives its answer away, so it is one group.
    """
    return np.where(has_several_golds(questions, golds), problems, questions)


def validation_mask(problems: np.ndarray, size: float, seed: int) -> np.ndarray:
    """Returns a mask of `size` random problems, or that share of them if below 1. Copies of a problem stay together."""
    distinct = np.unique(problems)
    count = max(1, round(size * len(distinct))) if size < 1 else int(size)
    if count >= len(distinct):
        raise UsageError(f"--val-size {size:g} leaves none of the {len(distinct):,} distinct prompts for training")
    return np.isin(problems, np.random.default_rng(seed).choice(distinct, count, replace=False))
