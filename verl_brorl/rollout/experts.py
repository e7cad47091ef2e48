"""Which of a prompt's traces may take an expert's place, and why the others may not."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np

from verl_brorl.rollout.results import Fault, Reward
from verl_brorl.rollout.traces import TraceEncoder, read_traces

# What becomes of an expert's place, and the cure when it is that of most.
CURES = {
    "missing": "the column brorl.expert.key is empty there",
    "too_long": "raise data.max_response_length",
    "unrewarded": "the reward function rejects them, and `verl-brorl check` shows which",
    "unscored": "the reward function failed on them",
    "bad_log_probs": "brorl.expert.log_probs_key must hold one log-probability for each token, the stop token included",
}
_ROUNDING = 1e-4


@dataclass
class Candidate:
    token_ids: list[int]
    teacher_log_probs: list[float] | None


def candidates(
    encoder: TraceEncoder, prompt_ids: list[int], expert_cell: Any, teacher_cell: Any, limit: int
) -> Iterator[Candidate | Fault]:
    """One entry for each trace in the cell. A trace is never cut: it would lose its answer."""
    for trace, teacher in zip_longest(read_traces(expert_cell), _teacher_lists(teacher_cell)):
        if not trace:
            continue
        ids = encoder.encode(prompt_ids, trace)
        if len(ids) > limit:
            yield Fault("too_long", f"{len(ids)} tokens against a limit of {limit}")
        elif teacher is not None and len(teacher) != len(ids):
            yield Fault("bad_log_probs", f"{len(teacher)} values for {len(ids)} tokens")
        elif teacher is not None and not (np.asarray(teacher, dtype=float) <= _ROUNDING).all():
            yield Fault("bad_log_probs", "a value above 0, or not a number")
        else:
            yield Candidate(ids, None if teacher is None else list(teacher))


def _teacher_lists(cell: Any) -> list[Any]:
    """A list of numbers belongs to the only trace; a list of lists has one entry a trace."""
    if cell is None or len(cell) == 0:
        return []
    return [cell] if any(np.isscalar(value) for value in cell) else list(cell)


def is_correct(reward: Reward) -> bool:
    return bool(reward.info.get("acc", reward.score) > 0)


def refusal(reward: Reward | Fault | None) -> Fault | None:
    """Why a scored trace may not be used, if there is a reason."""
    if not isinstance(reward, Reward):
        return Fault("unscored", reward.cause if reward else "")
    return None if is_correct(reward) else Fault("unrewarded", f"a score of {reward.score:g}")
