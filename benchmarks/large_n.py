"""The plugin beside stock verl at a large N. benchmarks/README.md gives the method and the results.

python benchmarks/large_n.py [PART ...]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

HERE = Path(__file__).absolute().parent
sys.path.append(str(HERE.parent / "tests"))

from support import engines, tiny  # noqa: E402
from support.launcher import SUPPORT, Launcher  # noqa: E402
from verl_brorl.local_ray import forked_python, private_ray  # noqa: E402

N = 512
PLUGIN, STOCK = "[plugin,cpu]", "cpu"
STEP_ROWS, MINI_BATCHES, STORAGE_UNITS = 128 * N, 8, 8
ENGINES_PYTHON = HERE.parent / ".venv-engines/bin/python"


def measure(folder, python, kind, recipe, *overrides):
    # A forked process would not count the pages that it shares, so the driver whose memory matters starts anew.
    command = [
        *([sys.executable] if kind in ("driver", "record") else python),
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


def medians(runs):
    return {name: median(run[name] for run in runs) for name, value in runs[0].items() if not isinstance(value, dict)}


def driver(folder, python):
    """Returns the figures of stock verl, and of the plugin at full size."""
    found = {}
    # 58 x 113 is 6,554 rows, a tenth of 128 x 512. A full step takes over two minutes, and so runs once.
    for recipe, prompts, n, steps in [(STOCK, 4, N, 3), (PLUGIN, 58, 113, 3), (PLUGIN, 128, N, 1)]:
        runs = measure(
            *(folder, python, "driver", recipe),
            f"data.train_batch_size={prompts}",
            "data.max_response_length=16384",
            f"actor_rollout_ref.rollout.n={n}",
            f"actor_rollout_ref.actor.ppo_mini_batch_size={prompts // MINI_BATCHES if prompts == 128 else prompts}",
            "actor_rollout_ref.actor.use_kl_loss=true",
            "algorithm.rollout_correction.rollout_is=token",
            f"trainer.total_training_steps={steps}",
            "trainer.val_before_train=false",
        )
        figures = found[recipe, prompts] = medians(runs) | {"rows": prompts * n}
        print(f"driver, {recipe}:", {name: round(value, 2) for name, value in figures.items()})
    growth = {name: round(found[PLUGIN, 128][name] / found[PLUGIN, 58][name], 1) for name in _TIMES}
    print("driver: ten times the rows take this many times as long:", growth)
    return {"stock": found[STOCK, 4], "plugin": found[PLUGIN, 128]}


_TIMES = ("generation", "driver", "ranks", "controller", "storage")


def record(folder, python):
    """Every prompt is new, as in a first pass, where the record has most to do."""
    data = tiny.save_rows(folder / "many.parquet", [tiny.problem(number) for number in range(4096)])
    for prompts, n in (512, 8), (16, N):
        flags = (f"data.train_batch_size={prompts}", f"actor_rollout_ref.rollout.n={n}", f"data.train_files={data}")
        flags += (f"actor_rollout_ref.actor.ppo_mini_batch_size={prompts}", "data.max_response_length=16384")
        flags += ("trainer.total_training_steps=4", "trainer.val_before_train=false")
        figures = medians(measure(folder, python, "record", PLUGIN, *flags))
        share = figures["record"] / (figures["driver"] - figures["record"])
        print(f"record, {prompts} x {n}: adds {share:.2%};", {name: round(value, 4) for name, value in figures.items()})


def micro_batches(folder, python):
    from micro_batches import report

    return report()


def validation(folder, python):
    from validation import report

    report()


def projection(stages, cuts):
    """The seconds for which GPUs would wait between generation and the end of the update, at 128 x 512."""
    for name, figures in stages.items():
        scale = STEP_ROWS / figures["rows"]
        for gpus in (8, 64):
            waits = {
                "driver and controller": scale * (figures["driver"] + figures["controller"]),
                "ranks and storage": scale * (figures["ranks"] / gpus + figures["storage"] / STORAGE_UNITS),
                "micro-batches": MINI_BATCHES * cuts[name, STEP_ROWS // MINI_BATCHES // gpus],
            }
            waits["in all"] = sum(waits.values())
            print(f"projection, {name}, {gpus} GPUs:", {part: round(seconds) for part, seconds in waits.items()})


def overhead(folder, python):
    for n, limit, label in (N, 16, "16 tokens"), (N, 16_384, "4,000 tokens on average"), (8, 16, "16 tokens"):
        flags = (
            f"data.train_batch_size={N // n}",
            f"actor_rollout_ref.rollout.n={n}",
            f"data.max_response_length={limit}",
        )
        runs = [measure(folder, python, "overhead", recipe, *flags) for recipe in (STOCK, PLUGIN)]
        stock, plugin = (medians(each)["cpu_ms"] for each in runs)
        print(
            f"overhead, N = {n}, {label}: stock {stock:.1f} ms, plugin {plugin:.1f} ms, {stock / plugin:.1f} times less"
        )
        print(f"  plugin, by process: {runs[1][-1]['processes']}")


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


def step_seconds(launch, recipe, *overrides, steps=4):
    """The medians of verl's timings, without the first of several steps."""
    run = launch(
        Path(tempfile.mkdtemp(dir=launch.inputs)),
        recipe,
        "actor_rollout_ref.model.external_lib=verl_brorl.cpu.engine",
        f"actor_rollout_ref.rollout.n={N}",
        "actor_rollout_ref.actor.ppo_mini_batch_size=4",
        "algorithm.adv_estimator=grpo",
        "data.max_response_length=16",
        "trainer.rollout_data_dir=null",
        f"trainer.total_training_steps={steps}",
        *overrides,
    )
    timings = [
        {name.removeprefix("timing_s/"): value for name, value in metrics.items() if name.startswith("timing_s/")}
        for metrics in list(run.metrics.values())[-3:]
    ]
    timing = medians(timings)
    print(f"  {recipe or 'stock'}, {overrides[-1]}:", {stage: round(value, 1) for stage, value in timing.items()})
    return timing


def compare_steps(label, launch, *flags):
    stock, plugin = (step_seconds(launch, recipe, *flags)["step"] for recipe in (None, "plugin"))
    print(f"{label}: stock {stock:.1f} s, plugin {plugin:.1f} s, {stock / plugin:.1f} times faster")


def step(folder, python):
    launch = Launcher(python, folder)

    def model_seconds(name):
        one_prompt = ("data.train_batch_size=1", "actor_rollout_ref.actor.ppo_mini_batch_size=1")
        timing = step_seconds(launch, None, *one_prompt, *MICRO_BATCHING[name], steps=1)
        return timing["old_log_prob"] + timing["update_actor"]

    best = min(MICRO_BATCHING, key=model_seconds)
    compare_steps(f"step, micro-batches of {best}", launch, *MICRO_BATCHING[best])


def vllm(folder, python):
    """Runs again in the environment that has vLLM."""
    if Path(sys.prefix) != ENGINES_PYTHON.parents[1]:
        subprocess.run([ENGINES_PYTHON, __file__, "vllm"], check=True)
        return
    inputs = tiny.save_inputs(folder / "for_vllm", hidden_size=64)  # vLLM's smallest attention head has 32 dimensions
    preloaded = ["verl.workers.rollout.vllm_rollout.vllm_async_server"]
    with forked_python(inputs, preloaded, engines.ENVIRONMENT) as fork:
        flags = (*engines.VLLM, "actor_rollout_ref.rollout.max_num_seqs=512", engines.NO_CPU_PREFLIGHT)
        compare_steps("step with vLLM", Launcher(fork, inputs, engines.ENVIRONMENT), *flags, *_fixed(64))


def sampling(folder, python):
    from sampling import simulate

    for name, (groups, rounds) in simulate().items():
        print(f"sampling, {name}: {groups:.1f} groups started, {rounds:.2f} rounds of requests")


def main():
    os.environ |= {"VERL_PLATFORM": "cpu", "GLOO_SOCKET_IFNAME": "lo"}  # for the parts that run in this process
    sys.stdout.reconfigure(line_buffering=True)
    parts = {
        part.__name__: part for part in (driver, record, micro_batches, validation, overhead, step, vllm, sampling)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)} (default: all)")
    chosen = parser.parse_args().parts or list(parts)
    if unknown := set(chosen) - set(parts):
        parser.error(f"no such part: {', '.join(unknown)}")
    with tempfile.TemporaryDirectory(dir="/tmp") as name, forked_python(folder := Path(name)) as python:
        tiny.save_model(folder / "model")
        tiny.save_rows(folder / "train.parquet", [tiny.problem(number) for number in range(256)])
        tiny.save_rows(folder / "val.parquet", [tiny.problem(0)])
        results = {part: parts[part](folder, python) for part in chosen}
    if {"driver", "micro_batches"} <= results.keys():
        projection(results["driver"], results["micro_batches"])


if __name__ == "__main__":
    main()
