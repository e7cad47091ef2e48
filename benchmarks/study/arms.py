"""The arms, and one run of one: supervised training if it has any, main_ppo, and the held-out counts."""

import json
import time
from dataclasses import dataclass
from itertools import accumulate

from benchmarks.study import reward, task
from verl_brorl.local_ray import MAIN_PPO, private_ray

MINI_BATCHES = 4
BASE_RATE, BASE_ROWS = 1e-4, 32 * 8  # other batches follow BroRL's square-root rule
SUPERVISED_RATE = 1e-3


@dataclass(frozen=True)
class Arm:
    recipe: str
    prompts: int = 32
    n: int = 8
    flags: tuple[str, ...] = ()
    supervised_first: bool = False

    @property
    def filters(self):
        return self.recipe in ("prorl", "brorl", "brorl_plus")

    def steps(self, budget):
        """Dynamic sampling spends the budget in fewer."""
        experts = self.recipe in ("rl_plus", "luffy", "brorl_plus")
        return max(1, round(budget / (self.prompts * (self.n - experts))))


ARMS = {
    "grpo": Arm("grpo"),
    "rl_plus": Arm("rl_plus"),
    "sft_grpo": Arm("grpo", supervised_first=True),
    "prorl": Arm("prorl"),
    "prorl_half": Arm("prorl", flags=("brorl.train_fraction=0.5",)),
    "brorl": Arm("brorl", prompts=8, n=128),
    "brorl_plus": Arm("brorl_plus", prompts=8, n=128),
    "luffy": Arm("luffy"),
}
DEFAULT_ARMS = list(ARMS)[:6]


def overrides(arm, seed, budget, model, folder):
    rate = BASE_RATE * (arm.prompts * arm.n / BASE_ROWS) ** 0.5
    return [
        f"+recipe=[{arm.recipe},cpu]",
        *arm.flags,
        f"actor_rollout_ref.model.path='{model}'",
        f"actor_rollout_ref.actor.optim.lr={rate}",
        f"actor_rollout_ref.actor.ppo_mini_batch_size={arm.prompts // MINI_BATCHES}",
        f"actor_rollout_ref.actor.data_loader_seed={seed}",
        "actor_rollout_ref.actor.ppo_max_token_len_per_gpu=16384",
        "actor_rollout_ref.actor.checkpoint.save_contents=[hf_model]",
        f"actor_rollout_ref.rollout.n={arm.n}",
        f"actor_rollout_ref.rollout.seed={seed}",
        f"data.train_files={folder}/train.parquet",
        f"data.val_files={folder}/unused.parquet",
        "data.shuffle=false",
        "data.filter_overlong_prompts=false",
        f"data.train_batch_size={arm.prompts}",
        f"data.max_prompt_length={task.PROMPT_LIMIT}",
        f"data.max_response_length={task.RESPONSE_LIMIT}",
        f"reward.custom_reward_function.path='{reward.__file__}'",
        f"trainer.total_training_steps={arm.steps(budget)}",
        f"trainer.save_freq={1 if arm.filters else arm.steps(budget)}",
        f"trainer.default_local_dir={folder}",
        "trainer.val_before_train=false",
        "trainer.logger=[file]",
    ]


def _logged_steps(file):
    lines = file.read_text().splitlines(keepends=True) if file.exists() else []
    return [json.loads(line)["data"] for line in lines if line.endswith("\n")]


def _generated(arm, step):
    """Dropped groups count, and so do cancelled ones, which the CPU server has mostly written by then."""
    experts = step.get("brorl/expert/used", 0) + step["brorl/sampling/cancelled"] * ("brorl/expert/used" in step)
    return int(step["brorl/sampling/started"] * arm.n - experts)


def _train(arm, seed, budget, model, folder, python):
    """The metrics of each step, up to the one that ends nearest to the budget."""
    command = [*python, *MAIN_PPO[1:], *overrides(arm, seed, budget, model, folder)]
    command.append(f"ray_kwargs.ray_init.runtime_env.py_executable='{' '.join(python)}'")
    metrics = folder / "metrics.jsonl"
    with private_ray(command, folder / "log", {"VERL_FILE_LOGGER_PATH": str(metrics)}) as process:
        while process.poll() is None:
            time.sleep(1)
            if arm.filters and sum(_generated(arm, step) for step in _logged_steps(metrics)) >= budget:
                break
        if process.returncode:
            raise SystemExit(f"main_ppo failed:\n{(folder / 'log').read_text()[-4000:]}")
    steps = _logged_steps(metrics)
    misses = [abs(total - budget) for total in accumulate(_generated(arm, step) for step in steps)]
    return steps[: misses.index(min(misses)) + 1]


def run(arm, seed, budget, model, folder, python):
    # All arms of a seed meet the same problems in the same order, and none twice.
    problems = task.problems(max(budget // 4, 1024), seed)
    task.save_problems(folder / "train.parquet", problems)
    task.save_problems(folder / "unused.parquet", problems[:1])
    traces, supervised_seconds = 0, 0.0
    if arm.supervised_first:
        traces, start = ARMS["rl_plus"].steps(budget) * ARMS["rl_plus"].prompts, time.monotonic()
        tuned = task.train_supervised(task.load_model(model), problems[:traces], SUPERVISED_RATE)
        supervised_seconds = time.monotonic() - start
        task.save_model(tuned, model := folder / "supervised")
    steps = _train(arm, seed, budget, model, folder, python)

    def total(*names):
        return sum(step.get(name, 0) for step in steps for name in names)

    rows = sum(step["brorl/sampling/kept"] * arm.n * step["brorl/trained/row_share"] for step in steps)
    return {
        "steps": len(steps),
        "rollouts": sum(_generated(arm, step) for step in steps),
        "groups": {name: total(f"brorl/sampling/{name}") for name in ("started", "cancelled", "kept")},
        "experts": total("brorl/expert/used"),
        "lost": total(*(name for name in steps[0] if name.startswith("brorl/lost/") and name != "brorl/lost/share")),
        "rows": traces + round(rows),
        "seconds": round(supervised_seconds + total("timing_s/step") - total("timing_s/save_checkpoint"), 1),
        "model_seconds": round(
            supervised_seconds + total("timing_s/old_log_prob", "timing_s/ref", "timing_s/update_actor"), 1
        ),
        "correct": task.count_correct(task.load_model(folder / f"global_step_{len(steps)}/actor/huggingface")),
    }
