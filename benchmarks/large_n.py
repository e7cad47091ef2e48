"""The plugin beside stock verl at a large N. docs/performance.md gives the method and the results.

python benchmarks/large_n.py [driver] [overhead] [step] [sampling]
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).absolute().parent
sys.path.append(str(HERE.parent / "tests"))

from support import tiny  # noqa: E402
from support.launcher import SUPPORT, Launcher, forked_python  # noqa: E402
from verl_brorl.local_ray import private_ray  # noqa: E402

N = 512


def measure(folder, python, kind, recipe, *overrides):
    # A forked process would not count the pages that it shares, so the driver whose memory matters starts anew.
    command = [
        *([sys.executable] if kind == "driver" else python),
        *(str(HERE / "measure.py"), kind, f"+recipe={recipe}"),
        f"ray_kwargs.ray_init.runtime_env.py_executable='{' '.join(python)}'",
        f"actor_rollout_ref.model.path={folder}/model",
        f"data.train_files={folder}/train.parquet",
        f"data.val_files={folder}/val.parquet",
        f"trainer.default_local_dir={folder}/run",
        f"reward.custom_reward_function.path={SUPPORT}/reward.py",
        f"actor_rollout_ref.rollout.n={N}",
        "algorithm.adv_estimator=grpo",
        *overrides,
    ]
    env = {"PYTHONPATH": str(HERE), "OMP_NUM_THREADS": "1"}  # as Ray gives verl's driver
    with private_ray(command, folder / "log", env) as process:
        if process.wait():
            sys.exit((folder / "log").read_text()[-4000:])
    return json.loads((folder / "result.json").read_text())


def driver(folder, python):
    seconds = {}
    # 58 x 113 is 6,554 rows, a tenth of 128 x 512.
    for recipe, prompts, n in [("[plugin,cpu]", 58, 113), ("[plugin,cpu]", 128, N), ("cpu", 4, N)]:
        rows = prompts * n
        tiny.save_rows(folder / "many.parquet", [tiny.problem(number) for number in range(rows)])
        result = measure(
            folder,
            python,
            "driver",
            recipe,
            f"data.train_batch_size={prompts}",
            f"data.val_files={folder}/many.parquet",
            f"actor_rollout_ref.rollout.n={n}",
            f"actor_rollout_ref.actor.ppo_mini_batch_size={prompts // 8 if prompts == 128 else prompts}",
            "actor_rollout_ref.actor.use_kl_loss=true",
            "algorithm.rollout_correction.rollout_is=token",
            "trainer.total_training_steps=1",
            "trainer.test_freq=-1",
        )
        seconds[recipe, rows] = result["seconds"]
        print(f"driver, {recipe}, {rows} rows: {result['peak_gib']:.2f} GiB, {result['seconds']:.1f} s")
    ratio = seconds["[plugin,cpu]", 65_536] / seconds["[plugin,cpu]", 6_554]
    print(f"driver: ten times the rows take {ratio:.1f} times as long")


def overhead(folder, python):
    for label, limit in (("16 tokens", 16), ("4,000 tokens on average", 16_384)):
        settings = ("data.train_batch_size=1", f"data.max_response_length={limit}")
        stock, plugin = (measure(folder, python, "overhead", recipe, *settings) for recipe in ("cpu", "[plugin,cpu]"))
        print(
            f"overhead, {label}: stock {stock['cpu_ms']:.1f} ms, plugin {plugin['cpu_ms']:.1f} ms a rollout,", end=" "
        )
        print(f"{stock['cpu_ms'] / plugin['cpu_ms']:.1f} times less\n  plugin, by process: {plugin['processes']}")


def _fixed(size):
    return (
        "actor_rollout_ref.actor.use_dynamic_bsz=false",
        f"actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu={size}",
        f"actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu={size}",
    )


MICRO_BATCHING = {
    "64 rows": _fixed(64),
    "512 rows": _fixed(512),
    "16,384 tokens": ("actor_rollout_ref.actor.ppo_max_token_len_per_gpu=16384",),
}


def step(folder, python):
    def seconds(recipe, *overrides):
        run = Launcher(python, folder)(
            Path(tempfile.mkdtemp(dir=folder)),
            recipe,
            "actor_rollout_ref.model.external_lib=verl_brorl.cpu.engine",
            f"actor_rollout_ref.rollout.n={N}",
            "actor_rollout_ref.actor.ppo_mini_batch_size=4",
            "algorithm.adv_estimator=grpo",
            "data.max_response_length=16",
            "trainer.rollout_data_dir=null",
            *overrides,
        )
        last = run.metrics[max(run.metrics)]
        timing = {key.removeprefix("timing_s/"): value for key, value in last.items() if key.startswith("timing_s/")}
        print(f"  {recipe or 'stock'}, {overrides[-1]}:", {stage: round(value, 1) for stage, value in timing.items()})
        return timing

    def model_seconds(name):
        one_prompt = ("data.train_batch_size=1", "actor_rollout_ref.actor.ppo_mini_batch_size=1")
        timing = seconds(None, *one_prompt, "trainer.total_training_steps=1", *MICRO_BATCHING[name])
        return timing["old_log_prob"] + timing["update_actor"]

    best = min(MICRO_BATCHING, key=model_seconds)
    stock = seconds(None, *MICRO_BATCHING[best])["step"]
    for fraction in (1.0, 0.5):
        plugin = seconds("plugin", *MICRO_BATCHING[best], f"brorl.train_fraction={fraction}")["step"]
        print(f"step, micro-batches of {best}, train_fraction {fraction}: stock {stock:.1f} s,", end=" ")
        print(f"plugin {plugin:.1f} s, {stock / plugin:.1f} times faster")


def sampling(folder, python):
    from sampling import simulate

    for name, (groups, rounds) in simulate().items():
        print(f"sampling, {name}: {groups:.1f} groups started, {rounds:.2f} rounds of requests")


def main():
    parts = {part.__name__: part for part in (driver, overhead, step, sampling)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)} (default: all)")
    chosen = parser.parse_args().parts or list(parts)
    if unknown := set(chosen) - set(parts):
        parser.error(f"no such part: {', '.join(unknown)}")
    with tempfile.TemporaryDirectory(dir="/tmp") as name, forked_python(folder := Path(name)) as python:
        tiny.save_model(folder / "model")
        tiny.save_rows(folder / "train.parquet", [tiny.problem(number) for number in range(256)])
        tiny.save_rows(folder / "val.parquet", [tiny.problem(0)])
        for part in chosen:
            parts[part](folder, python)


if __name__ == "__main__":
    main()
