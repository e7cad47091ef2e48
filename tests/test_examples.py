"""The example scripts compose for a GPU cluster, and are safe to spend money on. None of them starts verl here."""

import functools
import math
import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest
from omegaconf import OmegaConf
from verl.trainer.ppo.utils import need_reference_policy
from verl.utils.config import omega_conf_to_dataclass, validate_config

from support.manual import ROOT
from verl_brorl.config.refusals import check_launch
from verl_brorl.rehearsal.estimate import CARD, GIB, ModelSizes, estimate

EXAMPLES = ROOT / "examples"
SCRIPTS = sorted(file.name for file in EXAMPLES.glob("*.sh") if file.name != "common.sh")
LARGER_N = "continue_with_larger_n.sh"
CONTROLS = [
    (f"{method}_{engine}.sh", recipe)
    for method, recipe in (("brorl", "prorl"), ("rl_plus", "grpo"), ("rl_plus", "luffy"))
    for engine in ("fsdp", "megatron")
] + [("adaptive_fsdp.sh", "prorl")]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """It holds a checkpoint to continue from. Hydra takes the space and the comma in its name only inside quotes."""
    folder = tmp_path_factory.mktemp("examples") / "shared disk, a"
    for run in ("prorl_fsdp", "prorl_megatron"):
        (folder / "checkpoints" / run / "global_step_900/actor").mkdir(parents=True)
    return folder


@pytest.fixture(scope="module")
def launch(root, tmp_path_factory):
    """Runs a script with a `python` that prints its arguments. A variable set to None is left unset."""
    folder = tmp_path_factory.mktemp("bin")
    (folder / "python").write_text('#!/bin/sh\nprintf "%s\\0" "$@"\n')
    (folder / "python").chmod(0o755)

    def launch(script, *flags, **variables):
        env = {"PATH": f"{folder}:{os.defpath}", "BRORL_ROOT": str(root), "FROM_STEP": "900"} | variables
        env = {name: value for name, value in env.items() if value is not None}
        return subprocess.run([EXAMPLES / script, *flags], env=env, cwd=folder, capture_output=True, text=True)

    return launch


@pytest.fixture(scope="module")
def example(launch, compose):
    """The config that a script gives verl. Equal commands share one, so a test must not change it."""
    compose_once = functools.cache(compose)

    def example(script, *flags, **variables):
        result = launch(script, *flags, **variables)
        assert (result.returncode, result.stderr) == (0, "")
        arguments = result.stdout.split("\0")[:-1]
        assert arguments[:2] == ["-m", "verl.trainer.main_ppo"]
        return compose_once(*arguments[2:])

    return example


def differences(first, second, prefix=""):
    """The keys that differ between two unresolved trees, so not those that only follow another key."""
    if not (isinstance(first, dict) and isinstance(second, dict)):
        return set() if first == second else {prefix[:-1]}
    keys = first.keys() | second.keys()
    return set().union(*(differences(first.get(key, ...), second.get(key, ...), f"{prefix}{key}.") for key in keys))


@pytest.mark.costly
@pytest.mark.parametrize("script", SCRIPTS)
def test_example_composes(example, script):
    config = example(script, "trainer.save_freq=7")
    check_launch(config)
    validate_config(config, use_reference_policy=need_reference_policy(config), use_critic=False)
    node = config.actor_rollout_ref
    for part in (node.rollout, node.actor, config.algorithm):
        omega_conf_to_dataclass(part)
    assert node.actor.ppo_max_token_len_per_gpu >= config.data.max_prompt_length + config.data.max_response_length
    assert (node.actor.strategy == "megatron") == ("megatron" in script)
    assert config.trainer.save_freq == 7


@pytest.mark.parametrize("value", [None, "", "runs", "./runs", "~/runs"])
@pytest.mark.parametrize("script", SCRIPTS)
def test_unset_or_relative_root_is_refused(launch, script, value):
    result = launch(script, BRORL_ROOT=value)
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.startswith(f"{script}: set BRORL_ROOT to the absolute path")


@pytest.mark.costly
@pytest.mark.parametrize("script", SCRIPTS)
def test_example_stays_under_the_root_and_has_limits(example, root, script):
    config = example(script)
    trainer, model = config.trainer, config.actor_rollout_ref.model.path
    # Unresolved, as main_ppo hands it to Ray.
    board = OmegaConf.to_container(config.ray_kwargs.ray_init.runtime_env.env_vars)["TENSORBOARD_DIR"]
    assert Path(trainer.default_local_dir) == Path(board).parent == root / "checkpoints" / trainer.experiment_name
    assert Path(config.data.train_files).parent == Path(config.data.val_files).parent == root / "data"
    assert Path(model).is_relative_to(root) or re.fullmatch(r"(Qwen|nvidia)/[^/]+", model)
    assert trainer.logger == ["console", "tensorboard"]
    assert 0 < trainer.save_freq <= trainer.total_training_steps <= 1000
    assert trainer.max_actor_ckpt_to_keep == 3


@pytest.mark.costly
def test_no_run_resumes_from_another(example):
    configs = [example(script) for script in SCRIPTS]
    configs += [example(script, RECIPE=recipe) for script, recipe in CONTROLS]
    configs += [example(LARGER_N, N="16"), example(LARGER_N, OVERLAY="megatron")]
    configs.append(example("brorl_fsdp.sh", OVERLAY="cpu"))
    for key in ("experiment_name", "default_local_dir"):
        assert len({config.trainer[key] for config in configs}) == len(configs)


@pytest.mark.costly
def test_folder_follows_the_users_name(example, root):
    trainer = example("brorl_fsdp.sh", "trainer.experiment_name='second try'").trainer
    assert Path(trainer.default_local_dir) == root / "checkpoints/second try"


@pytest.mark.parametrize("method", ["brorl", "rl_plus"])
def test_megatron_overlay_is_the_megatron_example(launch, method):
    command = launch(f"{method}_megatron.sh").stdout
    assert f"+recipe=[{method},megatron]" in command
    for script in (f"{method}_fsdp.sh", f"{method}_megatron.sh"):
        assert launch(script, OVERLAY="megatron").stdout == command
    assert f"+recipe=[{method},megatron,cpu]" in launch(f"{method}_megatron.sh", OVERLAY="cpu").stdout


@pytest.mark.costly
@pytest.mark.parametrize("script", ["rl_plus_fsdp.sh", "rl_plus_megatron.sh"])
def test_rl_plus_trains_and_validates_on_the_same_prompt(example, script, tmp_path):
    """Runs the script's own `prepare` commands, on a row in the shape of each source."""
    import pyarrow.parquet as pq

    from support.tiny import make_tokenizer, problem, save_rows
    from verl_brorl.cli import main

    messages = [{"role": "system", "content": "Theirs."}, {"role": "user", "content": "1+1"}]
    sources = {
        "Elliott/Openr1-Math-46k-8192": problem(1) | {"prompt": messages},
        "HuggingFaceH4/MATH-500": {"problem": "1+1", "answer": "2"},
    }
    header = (EXAMPLES / "rl_plus_fsdp.sh").read_text().replace("\\\n#", "").replace(" --split test", "")
    for command in re.findall(r"verl-brorl prepare (.*)", header):
        source, *options = shlex.split(command.replace("$BRORL_ROOT", str(tmp_path)))
        save_rows(tmp_path / "source.parquet", [sources[source]])
        assert main(["prepare", str(tmp_path / "source.parquet"), *options]) == 0

    config = example(script)
    training, validation = (
        make_tokenizer().apply_chat_template(
            pq.read_table(tmp_path / "data" / Path(file).name)["prompt"][0].as_py(),
            chat_template=config.actor_rollout_ref.model.custom_chat_template,
            tokenize=False,
            add_generation_prompt=True,
        )
        for file in (config.data.train_files, config.data.val_files)
    )
    assert training == validation
    assert training.endswith("\\boxed{}.\nUser: 1+1\nAssistant: <think>\n")


@pytest.mark.costly
@pytest.mark.parametrize("overlay", [None, "megatron"])
@pytest.mark.parametrize(("n", "changed"), [(None, {"actor_rollout_ref.rollout.n"}), ("16", set())])
def test_larger_n_changes_n_alone_and_its_control_nothing(example, overlay, n, changed):
    first = example("brorl_fsdp.sh", RECIPE="prorl", OVERLAY=overlay)
    second = example(LARGER_N, N=n, OVERLAY=overlay)
    assert differences(OmegaConf.to_container(first), OmegaConf.to_container(second)) == changed | {
        *("trainer.experiment_name", "trainer.default_local_dir", "trainer.resume_mode", "trainer.resume_from_path"),
        *("trainer.total_training_steps", "trainer.total_epochs"),
        "ray_kwargs.ray_init.runtime_env.env_vars.TENSORBOARD_DIR",
    }
    node, trainer = second.actor_rollout_ref, second.trainer
    assert node.actor.optim.lr == pytest.approx(1e-6 * math.sqrt(node.rollout.n / 16))
    assert trainer.resume_mode == "resume_path"
    assert trainer.resume_from_path == f"{first.trainer.default_local_dir}/global_step_900"
    assert trainer.total_training_steps == trainer.total_epochs == 950


def test_larger_n_resumes_its_own_checkpoint_once_it_has_one(launch, tmp_path):
    run = tmp_path / "checkpoints/prorl_fsdp_from900_n128"
    run.mkdir(parents=True)
    (run / "latest_checkpointed_iteration.txt").write_text("905")
    for result in (launch(LARGER_N, BRORL_ROOT=str(tmp_path)), launch(LARGER_N, f"trainer.default_local_dir={run}")):
        assert f"trainer.default_local_dir='{run}'" in result.stdout
        assert "trainer.resume_" not in result.stdout


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"FROM_STEP": None}, "set FROM_STEP"),
        ({"FROM_STEP": "global_step_900"}, "set FROM_STEP"),
        ({"N": "0"}, "set N"),
        ({"STEPS": "-5"}, "set STEPS"),
        ({"FROM_STEP": "895"}, "prorl_fsdp/global_step_895/actor does not exist"),
    ],
)
def test_larger_n_refuses_a_bad_start(launch, variables, message):
    result = launch(LARGER_N, **variables)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr


MODELS = {
    "0.5B": ModelSizes(494_032_768, 0, 24, 896, 4864, 151_936, 24 * 2 * 128, ties_embeddings=True),
    "1.5B": ModelSizes(1_777_088_000, 0, 28, 1536, 8960, 151_936, 28 * 2 * 256),
    "7B": ModelSizes(7_615_616_512, 0, 28, 3584, 18944, 152_064, 28 * 2 * 512),
}


@pytest.mark.costly
@pytest.mark.parametrize("script", [script for script in SCRIPTS if script != LARGER_N])
def test_each_example_fits_by_the_estimate_that_the_manual_gives(example, script):
    config = example(script)
    assert config.actor_rollout_ref.actor.use_dynamic_bsz
    assert config.actor_rollout_ref.rollout.free_cache_engine
    needs = estimate(config, MODELS[re.search(r"-([\d.]+B)", Path(config.actor_rollout_ref.model.path).name)[1]])
    assert max(needs.training.high, needs.generation.high) <= 0.9 * CARD
    columns = (needs.training.high, needs.generation.high, needs.host, needs.checkpoint)
    row = " | ".join([f"`{script}`", *(f"{size / GIB:.0f}" for size in columns)])
    assert f"| {row} |" in (ROOT / "benchmarks/README.md").read_text().splitlines()


@pytest.mark.costly
@pytest.mark.parametrize("pipeline", ["brorl.sh", "rl_plus.sh", "sft_then_rl.sh"])
def test_a_pipelines_commands_parse_and_read_only_what_it_has_made(compose, tmp_path, monkeypatch, pipeline):
    import hydra

    from verl_brorl import cli

    for program in "verl-brorl", "python", "torchrun", "hf", "sed":
        (tmp_path / program).write_text(f'#!/bin/sh\nprintf "%s\\0" {program} "$@"; printf "\\1"\n')
        (tmp_path / program).chmod(0o755)
    (tmp_path / "checkpoints/sft").mkdir(parents=True)
    (tmp_path / "checkpoints/sft/latest_checkpointed_iteration.txt").write_text("3")
    env = {"PATH": f"{tmp_path}:{os.defpath}", "BRORL_ROOT": str(tmp_path)}
    printed = subprocess.run([EXAMPLES / "pipelines" / pipeline], env=env, capture_output=True, text=True, check=True)
    made, read, parsed = set(), [], []
    for name in "prepare", "evaluate", "report":
        monkeypatch.setattr(f"verl_brorl.cli.{name}.run", parsed.append)
    for program, *arguments in (command.split("\0")[:-1] for command in printed.stdout.split("\1")[:-1]):
        if program == "verl-brorl":
            cli.main(arguments)
            args = vars(parsed.pop())
            read = [*args.get("source", []), *args.get("data", []), *args.get("runs", [])]
            read += [args["model"]] if "checkpoints" in (args.get("model") or "") else []
            outputs = [args["out"], f"{args['out'].stem}_val.parquet"] if args.get("val_size") else [args["out"]]
        elif "verl.trainer.main_ppo" in arguments:
            check_launch(config := compose(*arguments[2:]))
            read, outputs = [config.data.train_files, config.data.val_files], [config.trainer.default_local_dir]
        elif program == "torchrun":
            with hydra.initialize_config_module("verl.trainer.config", version_base=None):
                read, outputs = [hydra.compose("sft_trainer_engine", arguments[4:]).data.train_files], []
        else:
            continue
        local = [str(path) for path in read if str(path).endswith(".parquet") or str(path).startswith("/")]
        assert {tmp_path / "data" / path for path in local} <= made
        made |= {tmp_path / "data" / path for path in outputs}
    assert len(made) > 3
