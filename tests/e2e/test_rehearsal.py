"""`brorl.rehearse=true` passes every example script, and catches what would waste a run."""

import re
import shlex
from pathlib import Path

import pytest

from support import tiny
from support.commands import GRPO, LORA, OWN_POOL, REWARD_MODEL, search_r1_row
from support.families import save_family, template_of
from support.launcher import SUPPORT, TIME_LIMIT_S
from support.manual import ROOT
from verl_brorl.cli import main
from verl_brorl.local_ray import private_ray

pytestmark = pytest.mark.e2e
slow = pytest.mark.slow

SCRIPTS = sorted(file.name for file in (ROOT / "examples").glob("*.sh") if file.name != "common.sh")
MODEL, ROLLOUT, REWARD = "actor_rollout_ref.model", "actor_rollout_ref.rollout", "reward.custom_reward_function"
SMALL_VOCABULARY = f"+{MODEL}.override_config.vocab_size=320"
TOOLS = """
tools:
  - class_name: {}
    config: {{type: native}}
    tool_schema:
      type: function
      function: {{name: add, description: Adds., parameters: {{type: object, properties: {{}}, required: []}}}}
"""
TOOL_AGENT = (f"{ROLLOUT}.agent.default_agent_loop=tool_agent", f"{ROLLOUT}.multi_turn.tool_config_path=tools.yaml")


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """Configs and tokenizers with no weights, and data as `prepare` writes it."""
    folder = tmp_path_factory.mktemp("rehearsal")
    for family in ("qwen2_5", "r1_distill"):
        save_family(family, folder / family)
    rows = [
        {
            "problem": f"What is {n} + 7?",
            "answer": str(n + 7),
            "generation": f"<think>\nAdd.\n</think>\n\\boxed{{{n + 7}}}",
        }
        for n in range(620)
    ]
    source = tiny.save_rows(folder / "sums.parquet", rows)
    flags = ["--trace-column", "generation", "--val-size", "20", "--out", str(folder / "train.parquet")]
    assert main(["prepare", str(source), *flags]) == 0
    return folder


@pytest.fixture
def rehearse(launch, shared, tmp_path):
    """Runs a script of examples/, a method or a recipe, as on a machine that knows nothing of the CPU back end."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/python").write_text(f'#!/bin/sh\nexec {shlex.join(launch.python)} "$@"\n')
    (tmp_path / "bin/python").chmod(0o755)
    (tmp_path / "root/checkpoints/prorl_fsdp/global_step_100/actor").mkdir(parents=True)

    def rehearse(name, *flags, family="r1_distill", fails=False, **variables):
        command = [str(ROOT / "examples" / name)]
        if not name.endswith(".sh"):
            ours = name if name.startswith("+method=") else f"+recipe={name}"
            command = [str(tmp_path / "bin/python"), "-m", "verl.trainer.main_ppo", ours]
        command += [f"{MODEL}.path={shared / family}", f"data.train_files={shared}/train.parquet"]
        command += [f"data.val_files={shared}/train_val.parquet", "brorl.rehearse=true", *flags]
        env = {"PATH": f"{tmp_path}/bin:/usr/bin:/bin", "BRORL_ROOT": str(tmp_path / "root"), "FROM_STEP": "100"}
        env |= {"VERL_PLATFORM": "", "PYTHONPATH": str(SUPPORT.parent), "HF_HUB_OFFLINE": "1"} | variables
        before = set(Path("/tmp").glob("brorl-rehearsal-*"))
        with private_ray(command, tmp_path / "log", env) as process:
            status, output = process.wait(TIME_LIMIT_S), (tmp_path / "log").read_text()
        assert bool(status) == fails, output
        assert [path.name for path in (tmp_path / "root/checkpoints").iterdir()] == ["prorl_fsdp"]
        assert not (tmp_path / "checkpoints").exists()
        assert not [path for path in set(Path("/tmp").glob("brorl-rehearsal-*")) - before if path.is_dir()]
        if fails:
            output = output.partition("verl-brorl: The rehearsal failed. ")[2]
            assert 0 < len(output.splitlines()) <= 9, output
        else:
            output = output[output.index("The rehearsal passed") :]
            assert len(output.splitlines()) <= 32 + 2 * ("WARNING: it" in output), output
        return " ".join(output.split())

    return rehearse


@pytest.mark.parametrize(
    "script", [script if script == "adaptive_fsdp.sh" else pytest.param(script, marks=slow) for script in SCRIPTS]
)
def test_every_example_passes(rehearse, script):
    family = "qwen2_5" if re.search("rl_plus|one_gpu|drop_in", script) else "r1_distill"
    screen = rehearse(script, SMALL_VOCABULARY, family=family)
    assert "a step, a save, a resume and a second step" in screen
    assert "It pays a right answer of sums (1, against 0 for a wrong one)." in screen
    assert "It pays no cheat that we tried." in screen
    assert "600 rows for training and 20 for validation" in screen
    assert ("with 8 experts" in screen) == bool(re.search("rl_plus|drop_in", script))
    assert ("megatron and vllm by the CPU back end" in screen) == ("megatron" in script)
    assert "WARNING" not in screen
    if script == "adaptive_fsdp.sh":
        assert "4,096 a step, and up to 5,120 with growth; 320 a validation (16 for each prompt)" in screen


@slow
def test_the_users_own_parts_in_an_async_mode_with_lora_and_a_real_vocabulary(rehearse, tmp_path):
    """All by relative paths. Its reward is graded, and its logger would need an account."""
    (tmp_path / "tools.yaml").write_text(TOOLS.format("verl.tools.base_tool.BaseTool"))
    (tmp_path / "mine.py").write_text(
        "from verl.utils.dataset.rl_dataset import RLHFDataset\n"
        "class Rows(RLHFDataset):\n"
        "    def __getitem__(self, item):\n"
        "        return super().__getitem__(item) | {'data_source': 'renamed'}\n"
        "def compute_score(data_source, solution_str, ground_truth, extra_info):\n"
        "    right = '{%s}' % ground_truth in solution_str\n"
        "    return {'score': 0.9 if right else 0.1, 'acc': right}\n"
    )
    flags = ["data.custom_cls.path=mine.py", "data.custom_cls.name=Rows", f"{REWARD}.path=mine.py", *TOOL_AGENT]
    flags += ["brorl.mode=colocate_async", "brorl.expert.key=target", f"{MODEL}.lora_rank=32", "trainer.logger=[wandb]"]
    flags += ["data.max_prompt_length=64", "data.filter_overlong_prompts=false", "brorl.share_prompts=true"]
    screen = rehearse("adaptive", *flags, family="qwen2_5")
    assert re.search(r"64 tokens on average. brorl.share_prompts=true spares about \d+%", screen)
    assert "It pays a right answer of renamed (0.9, against 0.1 for a wrong one)." in screen
    assert "WARNING: it pays many boxes on 4 of 4 rows of renamed, where chance explains 0" in screen
    assert re.search(r"in colocate_async mode with maxrl and the loss vanilla, with \d experts", screen)
    assert "WARNING: 200 of 200 prompts tried of data.train_files are over data.max_prompt_length=64" in screen


@slow
def test_a_search_r1_command_passes_with_a_method_and_not_with_our_reward(rehearse, tmp_path):
    (tmp_path / "tools.yaml").write_text(TOOLS.format("verl.tools.base_tool.BaseTool"))
    (tmp_path / "mine.py").write_text("from verl.utils.dataset.rl_dataset import RLHFDataset\n")
    data = tiny.save_rows(tmp_path / "search.parquet", [search_r1_row(number) for number in range(1100)])
    flags = [*GRPO, *TOOL_AGENT, f"data.train_files={data}", f"data.val_files={data}", SMALL_VOCABULARY]
    screen = rehearse("+method=adaptive", *flags, f"{ROLLOUT}.name=sglang", family="qwen2_5")
    assert "It pays a right answer of searchR1_nq (1, against 0 for a wrong one)." in screen
    # A dataset class may change the golds, so the launch leaves them to the rehearsal.
    flags += ["data.custom_cls.path=mine.py", "data.custom_cls.name=RLHFDataset"]
    assert "can read no gold that we tried of searchR1_nq" in rehearse("grpo", *flags, family="qwen2_5", fails=True)


@slow
@pytest.mark.parametrize(
    ("method", "flags", "said"),
    [
        ("brorl", (*LORA, f"{REWARD}.path=pkg://verl_brorl.rewards"), f"{ROLLOUT}.n from 512 to 4"),
        ("adaptive", (*REWARD_MODEL, *OWN_POOL), "Not shown, since a reward model needs a GPU"),
    ],
    ids=["lora", "reward model"],
)
def test_a_method_over_other_commands(rehearse, method, flags, said):
    flags = (*GRPO, "data.train_batch_size=512", SMALL_VOCABULARY, *flags)
    assert said in rehearse(f"+method={method}", *flags, family="qwen2_5")


@slow
def test_skipping_own_successes_and_prefixes(rehearse):
    flags = ["brorl.revisit.solved=0.5", "brorl.expert.own=true", "brorl.expert.use=prefix", "brorl.expert.key=target"]
    screen = rehearse("adaptive", SMALL_VOCABULARY, *flags)
    assert re.search(r"a resume and a second step.* with \d prefixes", " ".join(screen.split()))


@slow
def test_a_mixture_of_experts_without_sdpa(rehearse, shared):
    save_family("gpt_oss", shared / "gpt_oss", template_of("qwen2_5"))
    assert "a resume and a second step" in rehearse("grpo", SMALL_VOCABULARY, family="gpt_oss")


@slow
def test_a_critic_and_a_reward_model(rehearse, shared):
    flags = [f"critic.model.path={shared}/qwen2_5", "+critic.model.override_config.vocab_size=320", SMALL_VOCABULARY]
    flags += [f"{ROLLOUT}.name=sglang", "actor_rollout_ref.actor.use_dynamic_bsz=true", "data.train_batch_size=256"]
    flags += ["reward.reward_model.enable=true", "reward.reward_model.model_path=some/judge"]
    flags += ["reward.reward_model.rollout.name=vllm"]
    screen = rehearse("plugin", *flags, family="qwen2_5")
    assert "with gae and the loss vanilla" in screen
    assert "these were off: reward.reward_model" in screen
    assert "Not shown, since a reward model needs a GPU" in screen


@slow
@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("return extra_info['level']", "On a row of sums, the reward function failed: KeyError: 'level' (at "),
        ("return float(solution_str == ground_truth + '!')", "The reward pays no right answer of sums"),
    ],
    ids=["raises", "never pays"],
)
def test_a_broken_reward(rehearse, tmp_path, body, cause):
    (tmp_path / "mine.py").write_text(f"def compute_score(solution_str, ground_truth, extra_info, **_):\n    {body}\n")
    assert cause in rehearse("rl_plus", f"{REWARD}.path=mine.py", SMALL_VOCABULARY, fails=True)


@slow
@pytest.mark.parametrize(
    ("path", "cause"),
    [("mine.py", "The reward pays no right answer of rare:"), ("null", "does not know the data_source rare")],
    ids=["the user's reward", "verl's"],
)
def test_one_row_of_a_source_that_the_reward_does_not_know(rehearse, tmp_path, path, cause):
    (tmp_path / "mine.py").write_text(
        "def compute_score(data_source, solution_str, ground_truth, **_):\n"
        "    return float(data_source == 'openai/gsm8k' and solution_str.endswith('#### ' + ground_truth))\n"
    )
    rows = [tiny.problem(number, "rare" if number == 301 else "openai/gsm8k") for number in range(2000)]
    files = [f"data.{key}_files={tiny.save_rows(tmp_path / 'rows.parquet', rows)}" for key in ("train", "val")]
    assert cause in rehearse("grpo", *files, f"{REWARD}.path={path}", SMALL_VOCABULARY, family="qwen2_5", fails=True)


@slow
def test_a_failing_template(rehearse):
    template = f"{MODEL}.custom_chat_template='{{{{ raise_exception(\"A system message must come first\") }}}}'"
    cause = rehearse("adaptive_fsdp.sh", template, SMALL_VOCABULARY, fails=True)
    assert "The chat template fails on row 0 of data.train_files: TemplateError: A system message must" in cause


@slow
@pytest.mark.parametrize(
    ("tool", "flags", "cause"),
    [
        ("no_such_module.Tool", TOOL_AGENT, "multi_turn.tool_config_path=tools.yaml do not load"),
        ("verl.tools.base_tool.BaseTool", (*TOOL_AGENT, f"{ROLLOUT}.multi_turn.format=hermis"), "hermis"),
    ],
    ids=["class", "format"],
)
def test_a_wrong_tool_config(rehearse, tmp_path, tool, flags, cause):
    (tmp_path / "tools.yaml").write_text(TOOLS.format(tool))
    assert cause in rehearse("adaptive", *flags, SMALL_VOCABULARY, family="qwen2_5", fails=True)
