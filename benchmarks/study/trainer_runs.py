"""Runs through main_ppo, each beside the Ray-free loop on the same problems for as many steps."""

import json
import sys
import tempfile
import time
from dataclasses import dataclass
from itertools import accumulate, islice
from pathlib import Path

from benchmarks.study import reward
from benchmarks.study.arms import ARMS
from benchmarks.study.loop import Loop
from benchmarks.study.maze import MAZE
from benchmarks.study.multiplication import MULTIPLICATION
from benchmarks.study.sampling import count_correct
from benchmarks.study.task import Task, load_model
from verl_brorl.files.writing import write_atomically
from verl_brorl.local_ray import MAIN_PPO, private_ray

sys.path.append(str(Path(__file__).absolute().parents[2] / "tests"))

from support.launcher import read_lines
from verl_brorl.local_ray import forked_python


@dataclass(frozen=True)
class Check:
    task: Task
    arm: str
    rate: float
    seeds: int
    budget: int
    counts_rows: bool = False  # then the run ends within a budget of cost, and otherwise nearest to one of rollouts
    has_pool: bool = False  # it passes over the seed's pool, as the study does. Otherwise no problem comes twice
    save_every: int = 1  # steps. The run is scored at a checkpoint

    def files(self, out, trainer):
        return {seed: out / trainer / f"{self.task.name}-{self.arm}-{seed}.json" for seed in range(1, self.seeds + 1)}


CHECKS = [
    Check(MAZE, "my_adaptive", 1e-4, seeds=3, budget=360_000, counts_rows=True, has_pool=True, save_every=10),
    *(Check(MULTIPLICATION, arm, 1e-4, seeds=3, budget=24_000) for arm in ("grpo", "rl_plus", "prorl", "prorl_half")),
    Check(MULTIPLICATION, "brorl", 2e-4, seeds=3, budget=24_000),
]


def _overrides(check, seed, model, folder):
    arm = ARMS[check.arm]
    return [
        *arm.overrides(check.task),
        f"actor_rollout_ref.model.path='{model}'",
        f"actor_rollout_ref.actor.optim.lr={check.rate}",
        f"actor_rollout_ref.actor.data_loader_seed={seed}",
        "actor_rollout_ref.actor.ppo_max_token_len_per_gpu=16384",
        "actor_rollout_ref.actor.checkpoint.save_contents=[hf_model]",
        f"actor_rollout_ref.rollout.seed={seed}",
        f"data.train_files={folder}/train.parquet",
        f"data.val_files={folder}/unused.parquet",
        f"data.shuffle={check.has_pool}",
        f"data.seed={seed}",
        "trainer.total_epochs=100",
        "data.filter_overlong_prompts=false",
        f"data.max_prompt_length={check.task.prompt_limit}",
        f"data.max_response_length={check.task.response_limit}",
        f"reward.custom_reward_function.path='{reward.__file__}'",
        f"trainer.save_freq={check.save_every}",
        f"trainer.default_local_dir={folder}",
        "trainer.val_before_train=false",
        "trainer.logger=[file]",
    ]


def _figures(arm, step):
    """Cancelled groups count as rollouts, since the CPU server has mostly written them by then."""
    scored, experts = step["brorl/rollout/count"], step.get("brorl/expert/used", 0)
    dropped = step["brorl/sampling/started"] - step["brorl/sampling/cancelled"] - step["brorl/sampling/kept"]
    return {
        "rollouts": int(scored + step["brorl/sampling/cancelled"] * (arm.n - arm.has_experts)),
        "rows": round((scored + experts - dropped * arm.n) * step["brorl/trained/row_share"]),
        "seconds": step["timing_s/step"] - step.get("timing_s/save_checkpoint", 0),
        "model_seconds": sum(step.get(f"timing_s/{stage}", 0) for stage in ("old_log_prob", "ref", "update_actor")),
    }


def _through_main_ppo(check, seed, out, folder, python):
    problems = list(islice(check.task.problems(seed), check.task.pool if check.has_pool else check.budget // 4))
    check.task.save_problems(folder / "train.parquet", problems)
    check.task.save_problems(folder / "unused.parquet", problems[:1])
    command = [*python, *MAIN_PPO[1:], *_overrides(check, seed, out / check.task.name, folder)]
    command.append(f"ray_kwargs.ray_init.runtime_env.py_executable='{' '.join(python)}'")
    spent = [0]
    with private_ray(command, folder / "log", {"VERL_FILE_LOGGER_PATH": str(folder / "metrics.jsonl")}) as process:
        while spent[-1] < check.budget:
            if process.poll() is not None:
                raise SystemExit(f"main_ppo ended early:\n{(folder / 'log').read_text()[-4000:]}")
            time.sleep(2)
            steps = [_figures(ARMS[check.arm], line["data"]) for line in read_lines(folder / "metrics.jsonl")]
            spent = list(accumulate((step["rollouts"] + step["rows"] * check.counts_rows for step in steps), initial=0))
    allowed = [total for total in spent[:: check.save_every] if total <= check.budget or not check.counts_rows]
    last = spent.index(min(allowed, key=lambda total: abs(total - check.budget)))
    model = load_model(folder / f"global_step_{last}/actor/huggingface")
    totals = {name: round(sum(step[name] for step in steps[:last]), 1) for name in steps[0]}
    return {"steps": last, **totals, "correct": count_correct(model, check.task)}


def _through_the_loop(check, seed, out, steps):
    model = load_model(out / check.task.name)
    problems = check.task.passes(seed) if check.has_pool else check.task.problems(seed)
    loop = Loop(check.task, ARMS[check.arm], model, problems, check.rate, seed)
    for _ in range(steps):
        loop.step()
    return {"steps": steps, "rollouts": loop.rollouts, "rows": loop.rows, "correct": count_correct(model, check.task)}


def _save(path, result):
    print(path, file=sys.stderr)
    write_atomically(path, json.dumps(result).encode() + b"\n")


def train_missing(out):
    for check in CHECKS:
        for seed, file in check.files(out, "main_ppo").items():
            if not file.exists():
                with tempfile.TemporaryDirectory(dir="/tmp") as folder, forked_python(Path(folder)) as python:
                    _save(file, _through_main_ppo(check, seed, out, Path(folder), python))
            if not (twin := check.files(out, "loop")[seed]).exists():
                _save(twin, _through_the_loop(check, seed, out, json.loads(file.read_text())["steps"]))
