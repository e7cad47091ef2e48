"""Loads and saves the run's record, which is each problem's history and its kept correct response."""

import logging
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from omegaconf import DictConfig

from verl_brorl.config.seeds import data_seed
from verl_brorl.config.settings import Settings
from verl_brorl.errors import UsageError
from verl_brorl.files import migrations, records
from verl_brorl.files.evaluations import Evaluated
from verl_brorl.files.visits import Visits
from verl_brorl.files.writing import atomic_output
from verl_brorl.methods.prompt_tracker import PromptTracker
from verl_brorl.record.successes import Success, is_rare
from verl_brorl.record.table import make_visits
from verl_brorl.rows import Group
from verl_brorl.text.identity import ProblemIds, question_text

logger = logging.getLogger(__name__)


class RecordFiles:
    """Moves the record between the run and checkpoints, an evaluation's folder, and the file of problems' names."""

    def __init__(self, config: DictConfig, settings: Settings) -> None:
        self._config, self._settings, self._ids = config, settings, ProblemIds()
        self.prompt_tracker = self._new_prompt_tracker()
        self.earlier_visits: np.ndarray | None = None  # those from which this launch's record starts
        self._started_from = settings.record.start_from
        self._validated: set[tuple[str, str]] = set()  # named in this launch

    def _new_prompt_tracker(self) -> PromptTracker:
        """Returns an empty tracker of per-problem history, with this run's settings and seed."""
        return PromptTracker(self._settings, data_seed(self._config) or 0, self._ids)

    @property
    def _folder(self) -> Path:
        """Returns the run's folder."""
        return Path(self._config.trainer.default_local_dir)

    def start(self, dataset: Any, tokenizer: Any) -> None:
        """Sets up the dataset's problem ids, and loads the history that `brorl.record.start_from` names, if any.

        No model has loaded yet, so a wrong folder costs little.
        """
        self.prompt_tracker.ids = self._ids = ProblemIds.from_dataset(dataset)
        if not (name := self._config.brorl.record.start_from):
            return
        if ((folder := Path(str(name)).expanduser().resolve()) / records.TABLE_FILE).exists():
            self._start_from_checkpoint(folder, tokenizer)
        else:
            self._start_from_evaluation(Evaluated(folder))
        rows = map(dataset.__getitem__, range(len(dataset)))
        if not any(self.prompt_tracker.history(self.prompt_tracker.problem_id(row)).visits for row in rows):
            raise UsageError(
                f"brorl.record.start_from={name} holds none of the problems in data.train_files. Run "
                "`verl-brorl evaluate` on those files, with their system message, or set the key to null."
            )

    def _start_from_evaluation(self, evaluated: Evaluated) -> None:
        """Fills the record with an evaluation's counts per problem, and keeps its rare correct responses."""
        counts = evaluated.counts()
        self.earlier_visits = make_visits((problem, *each, 0, 0) for problem, each in counts.items())
        self.prompt_tracker.record.add(0, self.earlier_visits, in_data=False)
        for problem, row in evaluated.right_responses(1):
            if is_rare(right=counts[problem][1], samples=counts[problem][0]):
                self.prompt_tracker.successes.keep(problem, Success(row["response"]))

    def _start_from_checkpoint(self, checkpoint: Path, tokenizer: Any) -> None:
        """Fills the record from another run's checkpoint, whose weights this run may have merged.

        All that it knew counts as step 0. Under another tokenizer, only the text of its correct responses is kept.
        """
        self._read_record(checkpoint)
        if visits := Visits.read_up_to(checkpoint):  # `report` rebuilds a record from the log
            self.prompt_tracker.record = migrations.correct_visit_counts(self.prompt_tracker.record, visits.record())
            evaluated = make_visits([]) if visits.evaluated is None else visits.evaluated
            self.earlier_visits = np.concatenate([evaluated, *visits.by_step.values()])
        record, kept = self.prompt_tracker.record, self.prompt_tracker.successes.by_problem
        record.change_data()
        record.rows["first_success"] = record.rows["last_success"] = 0
        example = next((each for each in kept.values() if each.text and each.token_ids is not None), None)
        if example and tokenizer.decode(np.asarray(example.token_ids), skip_special_tokens=True) != example.text:
            logger.warning("%s had another tokenizer, so only the text of its successes is kept.", checkpoint)
            texts = {problem: each.text for problem, each in kept.items() if each.text}
            self.prompt_tracker.successes = self._new_prompt_tracker().successes
            for problem, text in texts.items():
                self.prompt_tracker.successes.keep(problem, Success(text))

    def _read_record(self, checkpoint: Path) -> None:
        """Replaces the per-problem history and the kept correct responses with the checkpoint's."""
        self.prompt_tracker = prompt_tracker = self._new_prompt_tracker()
        try:
            prompt_tracker.record = records.load_record(checkpoint)
            for problem, success in records.read_successes(checkpoint):
                prompt_tracker.successes.keep(problem, success)
        except (OSError, ValueError, EOFError) as error:
            raise UsageError(
                f"The record in {checkpoint} cannot be read: {error}. Copy {records.TABLE_FILE} and "
                f"{records.SUCCESSES_FILE} with the checkpoint, or name another."
            ) from error

    def load(self, checkpoint: Path, saved: Mapping[str, Any], has_new_data: bool, has_new_seed: bool = False) -> None:
        """Restores the per-problem history, kept responses and prompt sampling state from a checkpoint."""
        if not saved["record"]:
            logger.info("%s has no record of prompts, so a new one starts.", checkpoint)
            return
        if self._started_from not in (None, saved["record"]["started_from"]):
            logger.warning("brorl.record.start_from has no effect, since the checkpoint has a record of its own.")
        self._started_from, self.earlier_visits = saved["record"]["started_from"], None
        self._read_record(checkpoint)
        if not saved["record"].get("pools_copies") and (visits := Visits.read_up_to(checkpoint)):
            self.prompt_tracker.record = migrations.correct_visit_counts(self.prompt_tracker.record, visits.record())
        self.prompt_tracker.load_state_dict(saved["record"], restore_rng=not has_new_seed)
        if has_new_data:
            self.prompt_tracker.record.change_data()
        names = checkpoint.parent / records.NAMES_FILE
        if names.exists() and not (self._folder / names.name).exists():  # the checkpoint is another folder's
            with atomic_output(self._folder / names.name) as draft:
                shutil.copyfile(names, draft)

    def state(self) -> dict[str, Any]:
        """Returns the part of the record that goes into a checkpoint's brorl.json."""
        return {"record": self.prompt_tracker.state_dict() | {"started_from": self._started_from, "pools_copies": True}}

    def save(self, checkpoint: Path) -> None:
        """Writes the per-problem history and the kept correct responses into the checkpoint."""
        records.save_record(checkpoint, self.prompt_tracker.record, self.prompt_tracker.successes.by_problem)

    def log_new_prompts(self, groups: Iterable[Group]) -> None:
        """Appends each group's problem id, data source, index and question to the run's file of problem names."""
        names = (
            records.ProblemName(group.partition, group.problem, group.source, group.index, question_text(group.prompt))
            for group in groups
        )
        records.append_names(self._folder, names)

    def log_new_validation_prompts(self, groups: Iterable[Group]) -> None:
        """Appends to the file of problem names those validation problems that this launch has not yet written."""
        by_problem = {(group.source, group.problem): group for group in reversed(list(groups))}  # the first one wins
        new = {key: group for key, group in by_problem.items() if key not in self._validated}
        self._validated.update(new)
        self.log_new_prompts(new.values())
