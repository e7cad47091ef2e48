"""Run logs with names, and what each had cost by a given step."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from verl_brorl.errors import UsageError
from verl_brorl.run_log import FILE_NAME, History, read_history

MAX_RUNS = 20  # As many as the plots have colours.


@dataclass(frozen=True)
class Run:
    name: str
    history: History

    @property
    def validated_steps(self) -> list[int]:
        return sorted(step for step, counts in self.history.validations.items() if counts)

    def spent_by(self, steps: Sequence[int], figure: str) -> np.ndarray:
        """The total of a `Step` field over the logged steps up to each of `steps`."""
        logged = sorted(self.history.steps)
        totals = np.cumsum([0, *(getattr(self.history.steps[step], figure) for step in logged)], dtype=float)
        return totals[np.searchsorted(logged, steps, side="right")]

    def notes(self) -> Iterator[str]:
        """What a reader must know of the log to trust the figures."""
        history = self.history
        if history.resumed_at:
            yield f"resumed from step {', '.join(map(str, history.resumed_at))}"
        if history.superseded_records:
            yield f"{history.superseded_records:,} record(s) left out, as a later start redid or abandoned them"
        if history.torn_lines:
            yield f"{len(history.torn_lines):,} unreadable line(s) left out, the first at line {history.torn_lines[0]}"
        if missing := max([0, *history.steps, *history.validations]) - len(history.steps.keys() - {0}):
            yield f"{missing:,} step(s) are not in the log, so rollouts, tokens and time leave them out"
        if not self.validated_steps:
            yield "no validation is logged: set trainer.val_before_train=true and trainer.test_freq"
        elif len(self.validated_steps) == 1:
            yield f"validated only at step {self.validated_steps[0]}, so there is no before and after"


def load_runs(paths: Sequence[Path]) -> list[Run]:
    if not 1 <= len(paths) <= MAX_RUNS:
        raise UsageError(f"a report takes 1 to {MAX_RUNS} runs, not {len(paths)}")
    return [Run(name, read_history(path)) for name, path in zip(_names(paths), paths, strict=True)]


def _names(paths: Sequence[Path]) -> list[str]:
    """The shortest ends of the paths that tell the runs apart."""
    places = [path.parent if path.name == FILE_NAME else path for path in map(Path, map(os.path.abspath, paths))]
    for length in range(1, max(len(place.parts) for place in places) + 1):
        names = [str(Path(*place.parts[-length:])) for place in places]
        if len(set(names)) == len(names):
            return names
    raise UsageError(f"{max(places, key=places.count)} is given twice: name each run once")
