"""Train a small model on sums, on the CPU, and report its held-out accuracy before and after."""

import argparse
import random
import shlex
import subprocess
from collections.abc import Generator
from contextlib import suppress
from itertools import combinations_with_replacement
from pathlib import Path
from typing import Any

from verl_brorl.cli.report import print_report
from verl_brorl.errors import UsageError
from verl_brorl.local_ray import MAIN_PPO, private_ray
from verl_brorl.run_log import FILE_NAME, History, read_history

RECIPES = ("adaptive", "rl_plus", "luffy", "grpo", "brorl", "prorl", "brorl_plus")

STEPS = 6
HELD_OUT = 100
LOG_NAME = "verl.log"
# As a system message it replaces the model's own, which would be longer than the question and the answer together.
SYSTEM = 'End with "Answer:".'


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--recipe", choices=RECIPES, default="adaptive", help="the recipe to train with (default: %(default)s)"
    )
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder (default: %(default)s)"
    )
    parser.add_argument(
        "--out", type=Path, help="the folder for the data, the log and the report (default: runs/demo-RECIPE)"
    )


def run(args: argparse.Namespace) -> int:
    """Writes the demo's data, trains under a progress bar, and prints the report and the held-out accuracy."""
    from contextlib import closing

    from tqdm import tqdm

    folder = (args.out or Path("runs", f"demo-{args.recipe}")).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    write_data(folder)
    arguments = training_command(args.recipe, args.model, folder)
    print("VERL_PLATFORM=cpu " + " \\\n    ".join([shlex.join(arguments[:4]), *map(shlex.quote, arguments[4:])]))
    print(f"\nverl's output goes to {folder / LOG_NAME}\n")
    history = None
    layout = "{desc}: {n}/{total} steps |{bar:20}| {elapsed}{postfix}"
    with tqdm(total=STEPS, desc="Starting", bar_format=layout) as bar, closing(train(arguments, folder)) as news:
        for history in news:
            steps = len(history.steps) if history else 0
            stage = "Training" if history and history.validations and steps < STEPS else "Validating"
            changed = steps != bar.n or bool(history and bar.desc != stage)
            if history:
                bar.n, bar.desc = steps, stage
                if steps:
                    bar.set_postfix_str(f"{history.steps[steps].accuracy:.0%} of rollouts right", refresh=False)
            if changed or bar.fp.isatty():  # a log gets a line for each change, not for each second
                bar.refresh()
    assert history
    print_report([folder], folder / "report.html")
    before, after = validation_accuracy(history, 0), validation_accuracy(history, STEPS)
    print(f"\nHeld-out accuracy on {HELD_OUT} sums: {before:.0%} before, {after:.0%} after.")
    return 0


def _addition_row(index: int, a: int, b: int) -> dict[str, Any]:
    """Returns a row in verl's format that asks for a + b, with its gold and an expert's trace."""
    return {
        "data_source": "sums",
        "prompt": [{"role": "system", "content": SYSTEM}, {"role": "user", "content": f"What is {a} + {b}?"}],
        "reward_model": {"style": "rule", "ground_truth": str(a + b)},
        "extra_info": {"index": index},
        # The equation first: the model finds a bare answer too unlikely for RL-PLUS to give it a gradient.
        "target": f"{a} + {b} = {a + b}\nAnswer: {a + b}",
    }


def write_data(folder: Path) -> None:
    """Writes the training and held-out sums as Parquet.

    Pairs are held out unordered, so that b + a is not trained on either.
    """
    import pyarrow as pa
    import pyarrow.parquet as pq

    rng = random.Random(0)
    pairs = list(combinations_with_replacement(range(10, 50), 2))
    rng.shuffle(pairs)
    rows = [_addition_row(index, *rng.sample(pair, 2)) for index, pair in enumerate(pairs)]
    pq.write_table(pa.Table.from_pylist(rows[:HELD_OUT]), folder / "held_out.parquet")
    pq.write_table(pa.Table.from_pylist(rows[HELD_OUT:]), folder / "train.parquet")


def training_command(recipe: str, model: str, folder: Path) -> list[str]:
    """Returns the main_ppo command line for a few small steps of this recipe on the CPU."""
    paths = {
        "actor_rollout_ref.model.path": Path(model).absolute() if Path(model).exists() else model,
        "data.train_files": folder / "train.parquet",
        "data.val_files": folder / "held_out.parquet",
        "trainer.default_local_dir": folder,
    }
    return [
        *MAIN_PPO,
        f"+recipe=[{recipe},cpu]",
        *(f'{key}="{path}"' for key, path in paths.items()),
        # Alone, the model marks a right answer once in some hundreds of tries, which a few short steps may never see.
        *(["brorl.expert.key=target"] if recipe == "adaptive" else []),
        "data.train_batch_size=6",
        "data.max_prompt_length=128",
        "data.max_response_length=20",
        "actor_rollout_ref.rollout.n=6",
        "actor_rollout_ref.actor.ppo_mini_batch_size=6",
        "actor_rollout_ref.actor.optim.lr=5e-5",  # a few steps at the papers' rates would change nothing
        "actor_rollout_ref.rollout.val_kwargs.n=1",
        "actor_rollout_ref.rollout.val_kwargs.temperature=0",
        f"trainer.total_training_steps={STEPS}",
        f"trainer.test_freq={STEPS}",
        "trainer.resume_mode=disable",
    ]


def train(arguments: list[str], folder: Path) -> Generator[History | None, None, None]:
    """Runs the command, and yields this run's history about once a second: None until the trainer has started."""
    log, run_log = folder / LOG_NAME, folder / FILE_NAME
    earlier = run_log.stat().st_size if run_log.exists() else 0
    with private_ray(arguments, log) as process:
        while process.returncode is None:
            with suppress(subprocess.TimeoutExpired):
                process.wait(1)
            history = None
            with suppress(UsageError):  # a log that holds no figures yet
                history = read_history(folder) if run_log.exists() and run_log.stat().st_size > earlier else None
            yield history
    if process.returncode:
        ending = "\n".join(log.read_text(errors="replace").splitlines()[-15:])
        raise UsageError(f"main_ppo failed. {log} ends with:\n{ending}")


def validation_accuracy(history: History, step: int) -> float:
    counts = history.validations[step]
    return sum(count.correct for count in counts) / sum(count.samples for count in counts)
