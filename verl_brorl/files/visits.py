"""A run's visits, after those of the runs that it continues. `report` and `prepare` rebuild its record from them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from verl_brorl.record.table import PromptRecord, pool_visits_by_problem
from verl_brorl.run_log import FILE_NAME, History, read_history

WHY_NO_VISITS = "Earlier releases logged none, and nor does a run whose reward model shares its GPUs"


class Log(NamedTuple):
    folder: Path
    history: History


def first_step(history: History) -> int:
    """Returns the step of the checkpoint from which the run started, or 0."""
    return max(0, min([*(step - 1 for step in history.steps), *history.validations], default=0))


def find_parent(log: Log, others: Sequence[Log] = ()) -> Log | None:
    """Returns the log of the run whose checkpoint this run started from, or None.

    That is the run that its log names, if it is among the `others` or still on the disk. If the log names none, it is
    the only one of the `others` whose steps fit.
    """
    if log.history.evaluated or not (start := first_step(log.history)):
        return None
    if log.history.parent:
        named = Path(log.history.parent)
        others = (
            _find_log_at(named, others)
            or [other for other in others if other.folder.name == named.name]  # the folders have moved
            or _find_log_at(log.folder.parent / named.name, ())
        )
    fitting = [each for each in others if first_step(each.history) < start <= max(each.history.steps, default=0)]
    return fitting[0] if len(fitting) == 1 else None


def _find_log_at(folder: Path, known: Sequence[Log]) -> list[Log]:
    """Returns the log in `folder` as a list of one, from `known` or else from the disk, or an empty list."""
    found = [log for log in known if log.folder == folder]
    return found or ([Log(folder, read_history(folder))] if (folder / FILE_NAME).is_file() else [])


@dataclass(frozen=True)
class Visits:
    """The samples and right answers that each training step had for each problem."""

    evaluated: np.ndarray | None  # those of the evaluation or checkpoint from which the record started
    by_step: dict[int, np.ndarray]  # in the steps' order, with one for each problem
    unknown_steps: int  # whose visits no log at hand has

    @classmethod
    def from_histories(cls, lineage: Sequence[History]) -> Self:
        """Joins the visits of a run's history, its parent's and so on, each up to the step at which its child began."""
        found: dict[int, np.ndarray] = {}
        end = last = max(lineage[0].steps, default=0)
        for history in lineage:
            steps = history.steps.items()
            found |= {step: each.visits for step, each in steps if step <= end and each.visits is not None}
            end = min(end, first_step(history))
        evaluated = next((each.earlier_visits for each in lineage if each.earlier_visits is not None), None)
        by_step = {step: pool_visits_by_problem(found[step]) for step in sorted(found)}
        return cls(evaluated, by_step, last - len(found.keys() - {0}))

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Reads the visits in a run's log, and in the logs of the runs that it continues."""
        logs = [Log(folder.resolve(), read_history(folder))]
        while parent := find_parent(logs[-1]):
            logs.append(parent)
        return cls.from_histories([log.history for log in logs])

    @classmethod
    def read_up_to(cls, checkpoint: Path) -> Self | None:
        """Reads the visits up to a checkpoint's step from the run log beside it. Returns None if there is no log."""
        if not (checkpoint.parent / FILE_NAME).exists():
            return None
        visits, last = cls.read(checkpoint.parent), checkpoint.name.rpartition("_")[2]
        steps = {step: each for step, each in visits.by_step.items() if not last.isdecimal() or step <= int(last)}
        return replace(visits, by_step=steps)

    def record(self) -> PromptRecord:
        """Returns the per-problem record that these visits add up to."""
        record = PromptRecord()
        list(self.replay(record))
        return record

    def replay(self, record: PromptRecord) -> Iterator[int]:
        """Adds the visits to an empty record step by step, and yields each step once the record includes it."""
        if self.evaluated is not None:
            # Those of a checkpoint span many steps, and each step's retries must follow the visits that they extend.
            is_retry = self.evaluated["samples"] == 0
            for visits in np.split(self.evaluated, np.flatnonzero(is_retry[1:] & ~is_retry[:-1]) + 1):
                record.add(0, visits, in_data=False)
        for step, visits in self.by_step.items():
            record.add(step, visits)
            yield step
