"""`evaluate` with the CPU decoder, a teacher's log-probabilities, and the supervised start."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from support import tiny
from support.launcher import SUPPORT
from verl_brorl.cli import main
from verl_brorl.errors import UsageError
from verl_brorl.evaluation.evaluate import Evaluation, evaluate
from verl_brorl.evaluation.samples import Sampling
from verl_brorl.text.chat_tokens import ModelOptions

REWARD = ["--reward-kwargs", json.dumps({"scorers": {"*": f"{SUPPORT}/reward.py:compute_score"}})]
pytestmark = pytest.mark.costly


@pytest.fixture
def teacher():
    tiny.save_model(Path("model"))
    flags = ["--samples", "128", "--temperature", "1", "--max-tokens", "12", "--log-probs", *REWARD]
    assert main(["evaluate", "model", "data.parquet", "--out", "teacher", *flags]) == 0


def test_a_teachers_log_probabilities_are_those_of_the_trace_as_training_encodes_it(teacher, rows, capsys):
    assert main(["prepare", "data.parquet", "--traces-from", "teacher", "--experts", "2", "--out", "out.parquet"]) == 0
    model, tokenizer, checked = tiny.make_model(), tiny.make_tokenizer(), 0
    for row in rows("out.parquet"):
        for trace, log_probs in zip(row["target"], row["target_log_probs"], strict=True):
            ids = torch.tensor(tokenizer.encode(f"{row['prompt'][0]['content']}?{trace['content']}{tiny.EOS}"))
            expected = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(-1, ids[1:, None])[3:, 0]
            assert log_probs == pytest.approx(expected.tolist(), abs=1e-4)
            checked += 1
    assert checked >= 4
    capsys.readouterr()
    assert main(["check", "out.parquet", "--model", "model", "--no-verify"]) == 0
    assert f"{checked} traces have a teacher's log-probabilities\nPassed: 0 error(s), 0 w" in capsys.readouterr().out


def test_a_student_with_other_tokens_gets_the_traces_alone_and_check_sees_a_misfit(teacher, rows, capsys):
    student = tiny.make_tokenizer()
    student.add_tokens([a + b for a in tiny.CHARACTERS for b in tiny.CHARACTERS if "?" not in a + b])
    student.save_pretrained("student")
    prepare = ["prepare", "data.parquet", "--traces-from", "teacher", "--experts", "9", "--out", "out.parquet"]
    assert main([*prepare, "--model", "student"]) == 0
    assert "their tokens are not the student's" in capsys.readouterr().out
    assert main(["check", "out.parquet", "--model", "student", "--no-verify"]) == main(prepare) == 0
    assert "more or fewer tokens" not in capsys.readouterr().out
    assert main(["check", "out.parquet", "--model", "student", "--no-verify"]) == 0
    assert "more or fewer tokens than log-probabilities" in capsys.readouterr().out


def test_a_response_that_never_closes_the_thinking_of_its_prompt_earns_nothing(rows):
    tiny.save_model(Path("model"))
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(["<think>"])
    tokenizer.save_pretrained("model")
    model = tiny.make_model()
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.save_pretrained("model")
    Path("thinks.jinja").write_text(R1_TEMPLATE)
    command = [
        "evaluate",
        "model",
        "data.parquet",
        "--samples",
        "16",
        "--temperature",
        "1",
        "--max-tokens",
        "8",
        *REWARD,
    ]
    assert (
        main([*command, "--out", "plain"]) == main([*command, "--out", "open", "--chat-template", "thinks.jinja"]) == 0
    )
    golds = [row["reward_model"]["ground_truth"] for row in rows("data.parquet")]
    assert any(row["correct"] for row in rows("plain/responses.parquet"))
    answering = [row for row in rows("open/responses.parquet") if golds[row["row"]] in row["response"]]
    assert {(row["correct"], row["score"]) for row in answering} == {(False, 0)}


def test_new_weights_in_the_same_folder_are_another_model(teacher, capsys):
    os.utime("model/model.safetensors", (0, 0))
    assert main(["evaluate", "model", "data.parquet", "--out", "teacher"]) == 2
    assert "other settings: weights" in capsys.readouterr().err


# As DeepSeek-R1's does, it opens the thinking in the prompt and removes it from a finished turn.
R1_TEMPLATE = (
    "{% for m in messages %}{{ m.content.split('</think>')[-1] }}{{ eos_token if m.role == 'assistant' else '?' }}"
    "{% endfor %}{{ '<think>' if add_generation_prompt }}"
)


def test_our_dataset_keeps_the_thinking_that_a_template_removes():
    from verl_brorl.sft import TraceDataset

    tiny.save_rows("data.parquet", [tiny.problem(1, target="<think>1+1</think>#### 2")])
    assert main(["prepare", "data.parquet", "--for", "sft", "--out", "sft.parquet"]) == 0
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = R1_TEMPLATE
    (row,) = (TraceDataset("sft.parquet", tokenizer, {"pad_mode": "no_padding"})[0],)
    parts = [tokenizer.decode(row["input_ids"][row["loss_mask"] == trained]) for trained in (0, 1)]
    assert parts == ["1+1?<think>", f"1+1</think>#### 2{tiny.EOS}"]


# verl's entry point asks for an accelerator's backend, so the test joins the process group itself.
SUPERVISED_TRAINER = """
import sys, hydra, torch.distributed
from verl.trainer.sft_trainer import SFTTrainer
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
with hydra.initialize_config_module("verl.trainer.config", version_base=None):
    SFTTrainer(hydra.compose("sft_trainer_engine", sys.argv[1:])).fit()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [[], ["data.custom_cls.path=pkg://verl_brorl.sft", "data.custom_cls.name=TraceDataset", "model.lora_rank=16"]],
    ids=["verl's dataset", "ours, with LoRA"],
)
def test_verls_supervised_trainer_learns_the_traces_and_evaluate_takes_its_checkpoint(rows, flags):
    tiny.save_model(Path("model"))
    tiny.save_rows("data.parquet", [tiny.problem(number) for number in range(4)])
    assert main(["prepare", "data.parquet", "--for", "sft", "--out", "sft.parquet"]) == 0
    flags = [*flags, "model.path=model", "model.external_lib=verl_brorl.cpu.engine", "model.use_remove_padding=false"]
    flags += ["engine.strategy=fsdp2", "engine.use_torch_compile=false", "engine.dtype=float32", "optim.lr=1e-2"]
    flags += ["data.train_files=sft.parquet", "data.train_batch_size=4", "data.num_workers=0", "trainer.device=cpu"]
    flags += ["trainer.total_epochs=80", "trainer.logger=[console]", "trainer.default_local_dir=run"]
    env = os.environ | {"VERL_PLATFORM": "cpu", "GLOO_SOCKET_IFNAME": "lo"}
    one_process = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    subprocess.run([sys.executable, "-c", SUPERVISED_TRAINER, *flags], env=env | one_process, check=True)
    assert main(["evaluate", "run", "data.parquet", "--temperature", "0", "--max-tokens", "8", "--out", "eval"]) == 0
    assert sorted(row["response"] for row in rows("eval/responses.parquet")) == [f"#### {n}" for n in (1, 2, 3, 4)]


def test_a_resume_may_spread_the_engine_otherwise_but_not_change_its_samples():
    tiny.save_model(Path("model"))

    def run(**engine_kwargs):
        how = ModelOptions("model"), ["data.parquet"], Path("eval"), 1, Sampling(max_tokens=2), "cpu"
        return evaluate(Evaluation(*how, engine_kwargs=engine_kwargs))[0].counts

    assert run(tensor_parallel_size=2) == run(data_parallel_size=8, gpu_memory_utilization=0.5)
    with pytest.raises(UsageError, match="other settings: engine_kwargs"):
        run(quantization="fp8")


def test_no_key_among_the_engines_options_is_written_and_a_resume_may_have_another():
    tiny.save_model(Path("model"))
    for key in "hf_first", "hf_second":
        options = {"hf_token": key, "loader": {"aws_secret_access_key": key, "url": "s3://user:hf_word@bucket"}}
        how = ModelOptions("model"), ["data.parquet"], Path("eval"), 1, Sampling(max_tokens=2), "cpu"
        evaluate(Evaluation(*how, engine_kwargs=options))
        assert not any(b"hf_" in file.read_bytes() for file in Path("eval").iterdir())
        # As an earlier release wrote them. The next resume cleans the file.
        settings = json.loads((file := Path("eval/settings.json")).read_text())
        file.write_text(json.dumps(settings | {"engine_kwargs": options}))


@pytest.mark.parametrize("tied", [False, True])
def test_missing_weights_are_found_without_loading_any(tied, capsys):
    from safetensors.torch import load_file, save_file

    from verl_brorl.evaluation.models import require_whole

    config = tiny.make_model().config
    config.tie_word_embeddings = tied
    type(tiny.make_model())(config).save_pretrained("model")
    require_whole("model", False)
    assert "could not be checked" not in capsys.readouterr().err
    weights = load_file(file := "model/model.safetensors")
    save_file({name: each.clone() for name, each in weights.items() if "1.mlp.down" not in name}, file)
    with pytest.raises(UsageError, match=r"1 weights .* such as model.layers.1.mlp.down_proj.weight"):
        require_whole("model", False)


@pytest.mark.costly
def test_a_name_on_the_hub_is_located_only_if_it_holds_an_adapter(tmp_path):
    """In a new process, where nothing else has imported the hub's client."""
    for name, file in {"whole": "config.json", "adapted": "lora_adapter/adapter_config.json"}.items():
        repo = tmp_path / f"models--org--{name}"
        for path, text in {f"snapshots/{'a' * 40}/{file}": "{}", "refs/main": "a" * 40}.items():
            (repo / path).parent.mkdir(parents=True)
            (repo / path).write_text(text)
    script = "import sys; from verl_brorl.evaluation.models import locate; print(*map(locate, sys.argv[1:]))"
    env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    command = [sys.executable, "-c", script, "org/whole", "not a name", "org/adapted"]
    found = subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout.split()
    assert found == ["None", "None", str(tmp_path / "models--org--adapted/snapshots" / ("a" * 40))]
