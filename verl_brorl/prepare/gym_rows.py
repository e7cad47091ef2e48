"""The source `reasoning_gym:TASK,...`: puzzles that the library generates."""

import difflib
import random
import sys
from collections.abc import Iterator, Mapping
from contextlib import chdir, contextmanager, nullcontext, redirect_stdout
from dataclasses import dataclass, field
from tempfile import TemporaryDirectory
from typing import Any

from verl_brorl.errors import UsageError
from verl_brorl.files.reading import Record, Records
from verl_brorl.rewards.gym.reward import GYM, puzzle_gold
from verl_brorl.rewards.gym.tasks import LAX, UNSAID, library, task_names
from verl_brorl.text.identity import fingerprint

PREFIX = "reasoning_gym:"
MAX_SIZE = 10_000_000
# The library makes item i from seed + i, so nearby seeds give the same puzzles.
_VALIDATION_OFFSET = 10**9
_TRIES_PER_NEW_PUZZLE = 50


@dataclass(frozen=True)
class GymOptions:
    size: int | None = None
    seed: int = 0
    configs: Mapping[str, dict[str, Any]] = field(default_factory=dict)
    keep_lax: bool = False


class Puzzles:
    """Generates the rows of a source `reasoning_gym:TASK,...`."""

    def __init__(self, source: str, options: GymOptions) -> None:
        if not options.size or options.size > MAX_SIZE:
            raise UsageError(f"give the number of puzzles of each task with --size, from 1 to {MAX_SIZE:,}")
        self._options, self._size, self._notes = options, options.size, []
        self._used_prompts: set[str] = set()
        self.tasks = list(dict.fromkeys(filter(None, source.removeprefix(PREFIX).replace(" ", "").lower().split(","))))
        if self.tasks == ["all"]:
            self.tasks = [task for task in task_names() if options.keep_lax or task not in LAX]
            self._notes = [] if options.keep_lax else [f"left out, as they pay wrong answers: {', '.join(LAX)}"]
        for task in self.tasks or [""]:
            if task not in task_names():
                near = difflib.get_close_matches(task, task_names(), cutoff=0)
                raise UsageError(f"Reasoning Gym has no task {task!r}. The nearest are {', '.join(near)}; or write all")
            if task in LAX and not options.keep_lax:
                raise UsageError(
                    f"the scorer of {task} gives full marks to {LAX[task]}. Leave it out, or pass --keep-lax-tasks"
                )
            self._create_dataset(task, 1, 0)

    def training(self) -> Records:
        """Returns `--size` generated puzzles of each task, as rows for training."""

        def rows() -> Iterator[tuple[str, Record]]:
            """Yields each task's puzzles, and remembers their prompts so that validation can avoid them."""
            for task in self.tasks:
                for place, row in self._generate_rows(task, self._size, self._options.seed):
                    self._used_prompts.add(fingerprint(row["prompt"]))
                    yield place, row

        return Records(rows(), total=self._size * len(self.tasks), notes=self._notes)

    def validation(self, count: int) -> Records:
        """Returns `count` further puzzles, spread evenly over the tasks, and none that `training` gave."""

        def rows() -> Iterator[tuple[str, Record]]:
            """Yields each task's share of puzzles that are new and whose gold the reward can score."""
            for number, task in enumerate(self.tasks):
                wanted = len(range(number, count, len(self.tasks)))
                candidates = self._generate_rows(
                    task, (wanted + 1) * _TRIES_PER_NEW_PUZZLE, self._options.seed + _VALIDATION_OFFSET
                )
                while wanted:
                    place, row = next(candidates, ("", {}))
                    if not row:
                        raise UsageError(f"{task} has too few different puzzles. Lower --size or --val-size")
                    key = fingerprint(row["prompt"])
                    if key not in self._used_prompts and not GYM.gold_problem(row["ground_truth"], False):
                        self._used_prompts.add(key)
                        wanted -= 1
                        yield place, row

        return Records(rows(), total=count)

    def _create_dataset(self, task: str, size: int, seed: int) -> Any:
        """Creates Reasoning Gym's data set for the task, with its --task-config."""
        try:
            return library().create_dataset(task, size=size, seed=seed, **self._options.configs.get(task, {}))
        except (TypeError, AssertionError, ValueError) as error:
            raise UsageError(f"--task-config does not suit {task}: {error}") from error

    def _generate_rows(self, task: str, size: int, seed: int) -> Iterator[tuple[str, Record]]:
        """Yields `size` puzzles of the task as rows with a prompt and a gold, each with its place for messages."""
        dataset = self._create_dataset(task, size, seed)
        for index in range(size):
            random.seed(seed + index)  # a few tasks also draw from Python's global generator
            try:
                with redirect_stdout(sys.stderr), _in_scratch_folder() if task == "codeio" else nullcontext():
                    entry = dataset[index]
            except Exception as error:  # a generator gives up in its own way
                raise UsageError(f"{task} made no puzzle {index}: {error!r}. Try another --seed or config") from error
            gold = puzzle_gold(task, self._options.configs.get(task, {}), entry)
            question = f"{entry['question']}\n{UNSAID[task]}" if task in UNSAID else entry["question"]
            row = {"prompt": question, "ground_truth": gold, "data_source": f"reasoning_gym/{task}"}
            yield f"{task} {index}", row


@contextmanager
def _in_scratch_folder() -> Iterator[None]:
    """Runs the block in a temporary working directory, since some programs that make a puzzle write files."""
    with TemporaryDirectory() as folder, chdir(folder):
        yield
