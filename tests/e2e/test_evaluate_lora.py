"""`evaluate` on each form in which a LoRA run of main_ppo can be saved, against the adapter applied by hand."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file, save_file

from support import tiny
from support.evaluation import AS_IN_TRAINING
from verl_brorl.cli import main

pytestmark = [pytest.mark.e2e, pytest.mark.slow]
RANK, ALPHA = 4, 12
SAVED = "actor_rollout_ref.actor.checkpoint"


@pytest.fixture(scope="module")
def saved(launch, tmp_path_factory):
    """The second launch resumes the first at a rate of 0, so it saves the same adapter."""
    folder = tmp_path_factory.mktemp("lora")
    flags = [f"actor_rollout_ref.model.{flag}" for flag in (f"lora_rank={RANK}", f"lora_alpha={ALPHA}")]
    flags += ["actor_rollout_ref.actor.ppo_mini_batch_size=4", "trainer.n_gpus_per_node=2", "trainer.save_freq=1"]
    rate, contents = "actor_rollout_ref.actor.optim.lr", f"{SAVED}.save_contents=[model,optimizer,extra,hf_model]"
    launch(folder / "run", "grpo", *flags, f"{rate}=2e-2", contents)
    launch(
        folder / "run", "grpo", *flags, f"{rate}=0", f"+{SAVED}.save_lora_only=true", "trainer.total_training_steps=3"
    )
    actor = folder / "run/global_step_2/actor"
    shutil.copytree(actor, folder / "shards", ignore=shutil.ignore_patterns("*.safetensors"))
    shutil.copytree(actor, folder / "hf_model", ignore=shutil.ignore_patterns("*.pt"))
    merge = ["merge", "--backend", "fsdp", "--local_dir", actor, "--target_dir", folder / "export"]
    subprocess.run([sys.executable, "-m", "verl.model_merger", *merge], check=True)
    shutil.copytree(folder / "export/lora_adapter", folder / "peft")
    set_in_config(folder / "peft", base_model_name_or_path=str(launch.inputs / "model"))
    shutil.copytree(launch.inputs / "model", folder / "base")
    tiny.save_rows(folder / "data.parquet", [tiny.problem(number) for number in range(8)])
    return folder


def set_in_config(adapter, **fields):
    (file := adapter / "adapter_config.json").write_text(json.dumps(json.loads(file.read_text()) | fields))


def evaluate(out, *model):
    how = ["--temperature", "1", "--samples", "2", "--log-probs", *AS_IN_TRAINING]
    return main(["evaluate", *map(str, model[:1]), "data.parquet", "--out", str(out), *how, *model[1:]])


@pytest.fixture(autouse=True)
def in_the_folder(saved, monkeypatch):
    monkeypatch.chdir(saved)


def largest_error(out, model):
    tokenizer, errors = tiny.make_tokenizer(), []
    for row in pq.read_table(out / "responses.parquet").to_pylist():
        ids = torch.tensor((prompt := tokenizer.encode(f"{row['index']}+1?")) + row["token_ids"])
        expected = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(-1, ids[1:, None])[len(prompt) - 1 :, 0]
        errors.append((expected - torch.tensor(row["log_probs"])).abs().max().item())
    return max(errors)


@pytest.mark.parametrize(
    "model",
    [
        ["run/global_step_2"],
        ["run/global_step_2/actor/huggingface"],
        ["shards"],
        ["hf_model"],
        ["export"],
        ["export/lora_adapter"],
        ["peft"],
        ["run", "--base-model", "base"],
    ],
    ids=" ".join,
)
def test_the_samples_are_those_of_the_trained_model(model, tmp_path):
    weights, trained = load_file("hf_model/huggingface/model.safetensors"), tiny.make_model()
    for name, module in trained.named_modules():
        if (a := weights.get(f"base_model.model.{name}.lora_A.default.weight")) is not None:
            module.weight.data += ALPHA / RANK * weights[f"base_model.model.{name}.lora_B.default.weight"] @ a
    assert evaluate(tmp_path, *model) == 0
    # verl's merger rounds to bfloat16.
    assert (largest_error(tmp_path, trained) < 0.05, largest_error(tmp_path, tiny.make_model()) > 0.5) == (True, True)


def test_what_would_score_another_model_is_refused(tmp_path, capsys):
    def refusal(*model):
        assert evaluate(tmp_path / "out", *model) == 2
        return capsys.readouterr().err

    assert "--base-model" in refusal("run")
    assert "Leave it out" in refusal("export", "--base-model", "base")
    for sizes in {"num_hidden_layers": 1}, {"hidden_size": 16}:
        config = tiny.make_model().config
        config.update(sizes)
        type(tiny.make_model())(config).save_pretrained(tmp_path / "other")
        assert "does not fit its base model" in refusal("run", "--base-model", str(tmp_path / "other"))
    set_in_config(shutil.copytree("export", tmp_path / "no_alpha") / "lora_adapter", lora_alpha=0)
    assert "lora_alpha is 0" in refusal(tmp_path / "no_alpha")
    assert "would be random" in refusal(shutil.copytree("hf_model/huggingface", tmp_path / "copied"))
    weights = load_file(file := shutil.copytree("base", tmp_path / "torn") / "model.safetensors")
    save_file({name: each for name, each in weights.items() if "mlp.up" not in name}, file)
    assert "missing or do not fit" in refusal(tmp_path / "torn")


def test_a_folder_that_was_sampled_without_the_adapter_is_not_resumed(tmp_path, capsys):
    assert evaluate(tmp_path, "export") == evaluate(tmp_path, "export") == 0
    settings = json.loads((file := Path(tmp_path, "settings.json")).read_text())
    file.write_text(json.dumps({name: value for name, value in settings.items() if name != "adapter"}))
    assert evaluate(tmp_path, "export") == 2
    assert "drawn without the LoRA adapter" in capsys.readouterr().err
