"""Which responses are unfinished. A box that the model was about to take back must earn nothing."""

from typing import Any

import numpy as np

from verl_brorl.rewards.thinking import is_still_thinking
from verl_brorl.rollout.context import Context
from verl_brorl.rollout.jobs import Job
from verl_brorl.rollout.trajectory import Trajectory
from verl_brorl.rows import TRAIN


class Unfinished:
    def __init__(
        self, tokenizer: Any, stop_ids: set[int], response_limit: int, context: Context, cut_off_counts: bool
    ) -> None:
        self._tokenizer, self._stop_ids = tokenizer, stop_ids
        self._response_limit, self._context, self._cut_off_counts = response_limit, context, cut_off_counts
        self.blank_id = tokenizer.eos_token_id  # reward managers decode it to nothing

    def applies_to(self, job: Job, trajectory: Trajectory) -> bool:
        if self._cut_off_counts and job.partition == TRAIN and self._is_cut_off(trajectory):
            return True
        # After a tool's output, the template may open the thinking again for the last turn.
        row, fields = trajectory.rows[-1], trajectory.fields[-1]
        of_others = np.flatnonzero(np.trim_zeros(fields["loss_mask"].numpy(), "b") == 0)
        starts, ids = row.prompt_len + np.append(0, of_others[-1:] + 1), fields["input_ids"].numpy()
        return any(is_still_thinking(self._tokenizer, ids[:start], ids[start:]) for start in starts)

    def _is_cut_off(self, trajectory: Trajectory) -> bool:
        """verl reports "completed" for these too. A response may also end by itself on the last token it has."""
        row = trajectory.rows[-1]
        at_limit = row.response_len >= min(self._response_limit, self._context.room(row.prompt_len))
        return at_limit and int(trajectory.turns[-1].response_ids[-1]) not in self._stop_ids
