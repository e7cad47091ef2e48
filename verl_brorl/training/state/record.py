"""Where a run's record comes from, and where it goes: checkpoints, an evaluation's folder, and the file of names."""

import logging
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from omegaconf import DictConfig

from verl_brorl.config.settings import Settings
from verl_brorl.errors import UsageError
from verl_brorl.files import records
from verl_brorl.files.evaluations import Evaluated
from verl_brorl.files.writing import draft_of
from verl_brorl.methods.memory import Memory
from verl_brorl.record.successes import Success, is_rare
from verl_brorl.record.table import visits_of
from verl_brorl.rows import Group
from verl_brorl.text.identity import problem_id, question_text

logger = logging.getLogger(__name__)


class RecordFiles:
    def __init__(self, config: DictConfig, settings: Settings) -> None:
        self._config, self._settings = config, settings
        self.memory = self._new_memory()
        self.evaluated_visits: np.ndarray | None = None  # if this launch's record starts from an evaluation
        self._started_from = settings.record.start_from
        self._validated: set[tuple[str, str]] = set()  # named in this launch

    def _new_memory(self) -> Memory:
        return Memory(self._settings, self._config.data.get("seed") or 0)

    @property
    def _folder(self) -> Path:
        return Path(self._config.trainer.default_local_dir)

    def start_from_evaluation(self, dataset: Any) -> None:
        """It counts as each problem's first visit. No model has loaded yet, so a wrong folder costs little."""
        if not (folder := self._config.brorl.record.start_from):
            return
        evaluated = Evaluated(Path(folder).expanduser())
        counts, rows = evaluated.counts(), map(dataset.__getitem__, range(len(dataset)))
        if not any(problem_id(row["raw_prompt"], row) in counts for row in rows):
            raise UsageError(
                f"brorl.record.start_from={folder} holds none of the problems in data.train_files. Run "
                "`verl-brorl evaluate` on those files, with their system message, or set the key to null."
            )
        self.evaluated_visits = visits_of((problem, *each, 0, 0) for problem, each in counts.items())
        self.memory.record.add(0, self.evaluated_visits, in_data=False)
        for problem, row in evaluated.right_responses(1):
            if is_rare(right=counts[problem][1], samples=counts[problem][0]):
                self.memory.successes.keep(problem, Success(row["response"]))

    def load(self, checkpoint: Path, saved: Mapping[str, Any], has_new_data: bool) -> None:
        if not saved["record"]:
            logger.info("%s has no record of prompts, so a new one starts.", checkpoint)
            return
        if self._started_from not in (None, saved["record"]["started_from"]):
            logger.warning("brorl.record.start_from has no effect, since the checkpoint has a record of its own.")
        self._started_from, self.evaluated_visits = saved["record"]["started_from"], None
        self.memory = memory = self._new_memory()
        memory.load_state_dict(saved["record"])
        try:
            memory.record = records.load_record(checkpoint)
            for problem, success in records.read_successes(checkpoint):
                memory.successes.keep(problem, success)
        except (OSError, ValueError) as error:
            raise UsageError(
                f"The record in {checkpoint} cannot be read: {error}. Copy {records.TABLE_FILE} and "
                f"{records.SUCCESSES_FILE} with the checkpoint, or resume from another."
            ) from error
        if has_new_data:
            memory.record.change_data()
        names = checkpoint.parent / records.NAMES_FILE
        if names.exists() and not (self._folder / names.name).exists():  # the checkpoint is another folder's
            with draft_of(self._folder / names.name) as draft:
                shutil.copyfile(names, draft)

    def state(self) -> dict[str, Any]:
        return {"record": self.memory.state_dict() | {"started_from": self._started_from}}

    def save(self, checkpoint: Path) -> None:
        records.save_record(checkpoint, self.memory.record, self.memory.successes.by_problem)

    def name(self, groups: Iterable[Group]) -> None:
        names = (
            records.ProblemName(group.partition, group.problem, group.source, group.index, question_text(group.prompt))
            for group in groups
        )
        records.append_names(self._folder, names)

    def name_validated(self, groups: Iterable[Group]) -> None:
        new = {
            key: group
            for group in reversed(list(groups))
            if (key := (group.source, group.problem)) not in self._validated
        }
        self._validated.update(new)
        self.name(new.values())
