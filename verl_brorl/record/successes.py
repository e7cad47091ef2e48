"""The right responses that a run keeps: at most one for each problem, within a limit on their memory."""

from collections import OrderedDict
from dataclasses import dataclass

import numpy as np

_OVERHEAD = 700  # bytes of Python's objects for each


def is_rare(right: int, samples: int) -> bool:
    """Returns whether a group's first round has few enough right rollouts to keep one: at most a quarter, or one.

    Those that growth finds always count as rare.
    """
    return 0 < right <= max(1, samples / 4) and right < samples


@dataclass(frozen=True, slots=True)
class Success:
    """A right response. It has tokens if training found it, and a text if it is one turn that ended by itself."""

    text: str | None
    token_ids: np.ndarray | None = None  # int32
    log_probs: np.ndarray | None = None  # float32, as the server gave them
    mask: np.ndarray | None = None  # false on a tool's output, if there is any
    num_turns: int = 2  # as verl counts them

    @property
    def size(self) -> int:
        """Returns about how many bytes of memory it takes."""
        arrays = (each.nbytes for each in (self.token_ids, self.log_probs, self.mask) if each is not None)
        return _OVERHEAD + self.text.__sizeof__() + sum(arrays)


class Successes:
    def __init__(self, max_bytes: float) -> None:
        self.by_problem: OrderedDict[str, Success] = OrderedDict()  # the oldest first
        self.dropped = 0  # for lack of memory
        self._free_bytes = max_bytes

    def keep(self, problem: str, success: Success) -> None:
        """Stores the problem's right response in place of any earlier one, and drops the oldest if memory runs out."""
        if earlier := self.by_problem.pop(problem, None):
            self._free_bytes += earlier.size
        self.by_problem[problem] = success
        self._free_bytes -= success.size
        while self._free_bytes < 0:
            self._free_bytes += self.by_problem.popitem(last=False)[1].size
            self.dropped += 1
