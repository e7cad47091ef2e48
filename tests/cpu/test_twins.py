"""A twin of each model family, in the CPU server, `check` and `evaluate`."""

import asyncio
import json
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest
import torch
from transformers import AutoConfig, AutoTokenizer, GenerationConfig
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.model import get_hf_auto_model_class
from verl.workers.engine.fsdp.utils import unfuse_moe_params

from support import tiny
from support.families import FAMILIES, save_family, save_family_twin
from verl_brorl.cli import main
from verl_brorl.cpu.server import CpuServer
from verl_brorl.errors import UsageError
from verl_brorl.rehearsal.twin import save_twin

pytestmark = pytest.mark.costly

PROMPTS = [[1, 2, 3], [4], list(range(5, 40)), [1, 2, 3]]


def load(folder):
    return get_hf_auto_model_class(AutoConfig.from_pretrained(folder)).from_pretrained(folder).eval()


@pytest.fixture(scope="module", params=FAMILIES)
def twin(request, tmp_path_factory):
    # With large weights, a fault in the cache of one layer shows in the log-probabilities.
    folder = tmp_path_factory.mktemp("twin") / request.param
    return save_family_twin(request.param, folder, vocab_size=512, initializer_range=0.2)


@torch.no_grad()
def test_the_server_takes_verls_weights_and_samples_from_them(twin, recipe_with):
    flags = (f"actor_rollout_ref.model.path={twin}", "actor_rollout_ref.model.external_lib=null")
    node, model = recipe_with("cpu", *flags).actor_rollout_ref, load(twin)
    server = CpuServer(omega_conf_to_dataclass(node.rollout), node.model, replica_rank=0)

    async def generate():
        await server.load_weights(dict(unfuse_moe_params(model.state_dict().items(), model.config.model_type)), 1)
        params = {"logprobs": True, "ignore_eos": True}
        calls = (server.generate(prompt, params | {"max_tokens": 3 + n}, str(n)) for n, prompt in enumerate(PROMPTS))
        return await asyncio.gather(*calls)

    for prompt, output in zip(PROMPTS, asyncio.run(generate()), strict=True):
        log_probs = model(torch.tensor([prompt + output.token_ids])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        expected = log_probs[range(len(log_probs)), output.token_ids]
        assert output.log_probs == pytest.approx(expected.tolist(), abs=1e-4)


def test_the_server_samples_no_placeholder_of_an_image_or_a_video(recipe_with, tmp_path):
    flags = (f"path={tiny.save_model(tmp_path)}", "external_lib=null")
    node = recipe_with("cpu", *(f"actor_rollout_ref.model.{flag}" for flag in flags)).actor_rollout_ref
    model_config = omega_conf_to_dataclass(node.model)
    model_config.processor = SimpleNamespace(image_token_id=3, video_token_id=4)
    server = CpuServer(omega_conf_to_dataclass(node.rollout), model_config, replica_rank=0)  # with weights of 0
    output = asyncio.run(server.generate([1], {"max_tokens": 200, "ignore_eos": True, "seed": 0}, "id"))
    assert set(range(len(tiny.CHARACTERS) + 1)) - set(output.token_ids) == {3, 4}


def test_check_and_evaluate_take_it(twin, tmp_path, capsys):
    data = str(tiny.save_rows(tmp_path / "data.parquet", [tiny.problem(1, target="<think>\nhm\n</think>\n\n#### 2")]))
    assert main(["check", data, "--model", str(twin)]) == 0
    printed = capsys.readouterr().out
    assert f"#### 2{FAMILIES[twin.name].end_of_turn}\n" in printed
    assert "0 error(s), 0 warning(s)" in printed
    flags = ["--out", str(tmp_path / "out"), "--samples", "2", "--max-tokens", "3", "--engine", "cpu"]
    assert main(["evaluate", str(twin), data, *flags]) == 0
    assert pq.read_table(tmp_path / "out/responses.parquet").num_rows == 2


@pytest.mark.parametrize("name", ["r1_distill", "qwen3_5", "gemma", "glm", "gpt_oss", "nemotron"])
def test_a_twin_is_small_and_keeps_all_but_the_sizes(tmp_path, name):
    source, folder = save_family(name, tmp_path / "source", "{{ messages[0].content }}"), tmp_path / "twin"
    (source / "model.safetensors.index.json").write_text("{}")
    real = AutoConfig.from_pretrained(source)
    count, model = save_twin(real, str(source), folder), load(folder)
    small, real = model.config.get_text_config(), real.get_text_config()
    assert count == model.num_parameters() < 2 * 64 * real.vocab_size + 10**6
    assert (model.dtype, type(model).__name__) == (torch.float32, *FAMILIES[name].config["architectures"])
    assert (small.vocab_size, small.max_position_embeddings) == (real.vocab_size, real.max_position_embeddings)
    assert small.num_hidden_layers <= 6
    assert set(getattr(small, "layer_types", ())) == set(getattr(real, "layer_types", ()))
    assert any("experts" in weight for weight in model.state_dict()) == (name in ("glm", "gpt_oss", "nemotron"))
    assert GenerationConfig.from_pretrained(folder) == GenerationConfig.from_pretrained(source)
    assert AutoTokenizer.from_pretrained(folder).chat_template == "{{ messages[0].content }}"
    assert {file.name for file in folder.iterdir()} == {file.name.split(".index")[0] for file in source.iterdir()}
    assert "quantization_config" not in json.loads((folder / "config.json").read_text())


def test_a_twin_shares_its_fewer_frequencies_out_among_time_height_and_width(tmp_path):
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
    config = AutoConfig.for_model(
        "qwen2_5_vl", text_config={"rope_parameters": rope}, architectures=["Qwen2_5_VLForConditionalGeneration"]
    )
    save_twin(config, str(tmp_path), tmp_path / "twin")
    model = load(tmp_path / "twin")
    assert model.config.text_config.rope_parameters["mrope_section"] == [4, 6, 6]
    assert model(torch.tensor([[1, 2, 3]])).logits.isfinite().all()


def test_a_twin_is_the_same_each_time(tmp_path):
    first = save_family_twin("qwen2_5", tmp_path / "first", vocab_size=512)
    torch.rand(1)
    second = save_family_twin("qwen2_5", tmp_path / "second", vocab_size=512)
    assert (first / "model.safetensors").read_bytes() == (second / "model.safetensors").read_bytes()


def test_a_model_whose_sizes_have_unknown_names_is_refused(tmp_path):
    config = AutoConfig.for_model("gpt2", n_positions=10**6, architectures=["GPT2LMHeadModel"])
    with pytest.raises(UsageError, match=r"twin of this gpt2 model: its layers still have 64,.* the most in wpe"):
        save_twin(config, str(tmp_path), tmp_path / "twin")
