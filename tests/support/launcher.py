"""Runs the real main_ppo on the tiny model, and reads back what the run wrote."""

import json
import time
from dataclasses import dataclass, field
from pathlib import Path

from support.manual import undocumented_metrics
from verl_brorl.local_ray import MAIN_PPO, private_ray

SUPPORT = Path(__file__).parent
RESPONSE_LENGTH = 8
TIME_LIMIT_S = 600


def wait_until(condition, process, log):
    deadline = time.monotonic() + TIME_LIMIT_S
    while not condition() and process.poll() is None:
        assert time.monotonic() < deadline, f"The run hung:\n{log.read_text()[-6000:]}"
        time.sleep(0.05)


def read_lines(path):
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


@dataclass
class Run:
    folder: Path
    model: Path  # the one that it started from
    status: int | None = None

    @property
    def log(self):
        return (self.folder / "log").read_text()

    @property
    def metrics(self):
        """By step."""
        return {line["step"]: line["data"] for line in read_lines(self.folder / "metrics.jsonl")}

    def rows(self, step, kind="train"):
        return read_lines(self.folder / kind / f"{step}.jsonl")

    def groups(self, step, kind="train"):
        groups = {}
        for row in self.rows(step, kind):
            groups.setdefault((row["uid"].partition("_")[0], row.get("prefix_len")), []).append(row)
        return list(groups.values())


@dataclass
class Launcher:
    python: list[str]
    inputs: Path  # holds model/, train.parquet and val.parquet
    env: dict[str, str] = field(default_factory=dict)
    wrapper: tuple[str, ...] = ()  # a command that runs the one that follows it

    def __call__(self, folder, recipe, *overrides, **options):
        """Trains the tiny model with a recipe, or with stock verl if that is None."""
        flags = [
            f"+recipe=[{recipe},cpu]" if recipe else "+recipe=cpu",
            f"actor_rollout_ref.model.path={self.inputs}/model",
            "actor_rollout_ref.model.external_lib=[verl_brorl.cpu.engine,support.extensions]",
            "actor_rollout_ref.rollout.n=8",
            f"data.train_files={self.inputs}/train.parquet",
            f"data.val_files={self.inputs}/val.parquet",
            "data.train_batch_size=4",
            "data.max_prompt_length=16",
            f"data.max_response_length={RESPONSE_LENGTH}",
            f"reward.custom_reward_function.path={SUPPORT}/reward.py",
            "trainer.total_training_steps=2",
            "trainer.val_before_train=false",
            *["brorl.cut_off_is_wrong=false"] * bool(recipe),  # the random model seldom stops by itself
        ]
        return self.command(folder, *flags, *overrides, **options)

    def command(self, folder, *flags, fails=False, kill_when=None, watch=None):
        """Adds only where the run writes. `kill_when` and `watch` are called with the run all the while."""
        folder.mkdir(exist_ok=True)
        run = Run(folder, self.inputs / "model")
        (folder / "metrics.jsonl").unlink(missing_ok=True)
        command = [
            *self.wrapper,
            *self.python,
            *MAIN_PPO[1:],
            f"ray_kwargs.ray_init.runtime_env.py_executable='{' '.join(self.python)}'",
            "trainer.logger=[file]",
            f"trainer.default_local_dir={folder}",
            f"trainer.rollout_data_dir={folder}/train",
            *flags,
        ]
        env = {
            "PYTHONPATH": str(SUPPORT.parent),
            "RAY_DEDUP_LOGS": "0",
            "TEST_RUN_FOLDER": str(folder),
            "VERL_FILE_LOGGER_PATH": str(folder / "metrics.jsonl"),
        } | self.env
        with private_ray(command, folder / "log", env) as process:
            wait_until(lambda: (watch and watch(run)) or (kill_when and kill_when(run)), process, folder / "log")
            run.status = process.poll()
        expected = run.status is None if kill_when else bool(run.status) == fails
        assert expected, f"main_ppo ended with {run.status}:\n{run.log[-6000:]}"
        assert fails or "Aborter._send" not in run.log, "an abort failed in a server"
        undocumented = undocumented_metrics({name for metrics in run.metrics.values() for name in metrics})
        assert not undocumented, undocumented
        return run
