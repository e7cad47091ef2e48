"""A tiny Qwen2.5-VL through main_ppo. These tests are here because only this environment has torchvision."""

import dataclasses
import functools
import io
import re

import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from support import adaptive, tiny
from support.commands import ACTOR, GRPO, LORA, MODEL, ROLLOUT, png
from support.engines import NO_CPU_PREFLIGHT, VLLM
from support.families import save_family, save_family_twin
from support.launcher import RESPONSE_LENGTH
from support.oracle import PLAIN_SGD
from verl_brorl.cli import main

pytestmark = pytest.mark.e2e

ON_VLLM = (
    NO_CPU_PREFLIGHT,
    *VLLM,
    f"+{ROLLOUT}.engine_kwargs.vllm.skip_mm_profiling=true",  # it would encode the largest image, for minutes
)
# By a prompt's number: one image or two, of several shapes, or none.
IMAGES = [[(56, 84)], [(56, 56)], [(84, 56), (56, 112)], [(112, 84)], [(56, 56)], [], [(56, 140)], [(84, 84)]] * 2


def images_of(number, shift=0):
    return [png([number + shift, place], size) for place, size in enumerate(IMAGES[number])]


@pytest.fixture(scope="module")
def inputs_with_images(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    path = save_family_twin("qwen2_5_vl", folder / "model", vocab_size=320, initializer_range=0.1)
    model, processor = AutoModelForImageTextToText.from_pretrained(path), AutoProcessor.from_pretrained(path)
    # It writes only digits, so that a rollout's text gives back its tokens.
    unwritten = sorted(set(range(320)) - set(processor.tokenizer.encode("0123456789<|im_end|>")))
    with torch.no_grad():
        model.get_input_embeddings().weight[:, 0] = 3.0
        for layer in model.model.language_model.layers:
            layer.self_attn.o_proj.weight[0] = layer.mlp.down_proj.weight[0] = 0
        model.lm_head.weight[:, 0] = 0
        model.lm_head.weight[unwritten, 0] = -20.0
    model.save_pretrained(path)
    rows = []
    for number, kind in enumerate(adaptive.MIXED * 2):
        gold, trace = adaptive.KINDS[kind]
        prompt = [{"role": "user", "content": "<image>" * len(IMAGES[number]) + f"{number}+1"}]
        images = [{"bytes": image, "path": None} for image in images_of(number)]
        reward = {"ground_truth": gold, "style": "rule"}
        rows.append(tiny.problem(number, prompt=prompt, images=images, reward_model=reward, target=trace))
    for name in ("train", "val"):
        tiny.save_rows(folder / f"{name}.parquet", rows)
    return folder


def statistics(processor, model, row, shift=0):
    """From transformers' own processor and positions. A `shift` shows the model other images."""
    number = int(re.search(r"(\d+)\+1", row["input"])[1])
    images = [Image.open(io.BytesIO(image)) for image in images_of(number, shift)]
    marks = "<|vision_start|><|image_pad|><|vision_end|>" * len(images)
    end = "<|im_end|>" if len(row["output"]) < RESPONSE_LENGTH else ""
    text = f"<|im_start|>user\n{marks}{number}+1<|im_end|>\n<|im_start|>assistant\n{row['output']}{end}"
    inputs = processor(text=[text], images=images or None, return_tensors="pt")
    length = len(row["output"]) + bool(end)
    model.model.rope_deltas = None
    log_probs = model(**inputs).logits[0, -length - 1 : -1].log_softmax(-1)
    return log_probs[range(length), inputs["input_ids"][0, -length:]].exp(), -(log_probs.exp() * log_probs).sum(-1)


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param(["trainer.n_gpus_per_node=2"], id="two ranks"),
        pytest.param(ON_VLLM, id="vllm", marks=pytest.mark.slow),
    ],
)
def test_the_gradient_with_growth_and_experts(launch, inputs_with_images, tmp_path, flags):
    """Its two mini-batches differ in size, so one is padded."""
    flags = [*PLAIN_SGD, *adaptive.FLAGS, f"{ACTOR}.optim.lr=0.2", f"{ACTOR}.ppo_mini_batch_size=4", *flags]
    flags += ["algorithm.adv_estimator=grpo", f"{ACTOR}.use_kl_loss=true", f"{ACTOR}.kl_loss_type=k2"]
    flags += ["data.max_prompt_length=64", "trainer.test_freq=2", "+method=adaptive"]
    run = dataclasses.replace(launch, inputs=inputs_with_images)(tmp_path, None, *flags)
    of_model = functools.partial(statistics, AutoProcessor.from_pretrained(run.model))
    method = dataclasses.replace(adaptive.METHOD, statistics=of_model, clip=(0.8, 1.2), dual_clip=3)
    for step in (1, 2):
        adaptive.assert_growth(run, step)
        assert run.metrics[step]["training/rollout_probs_diff_max"] < 1e-4
        print(error := method.error(run, step, mini_batches=2, n=adaptive.N))
        assert error < 1e-4
    with_other_images = dataclasses.replace(method, statistics=functools.partial(of_model, shift=1))
    assert with_other_images.error(run, 2, mini_batches=2, n=adaptive.N) > 1e-3
    assert "val-core/sums/acc/mean@1" in run.metrics[2]


@pytest.mark.slow
@pytest.mark.parametrize("lora", [(), (*LORA, f"{MODEL}.exclude_modules=.*visual.*")], ids=["all weights", "lora"])
def test_a_geo3k_command_passes_its_rehearsal(launch, tmp_path, lora):
    """From the data set's own columns. verl's scorer gives a right answer without thinking 0.9."""
    rows = [
        {
            "images": [{"bytes": png(number, (1008, 1008) if number == 3 else (56, 84)), "path": None}],
            "problem": f"<image>Find x + {number}.",
            "answer": str(number),
            "solution": f"It is \\boxed{{{number}}}",
        }
        for number in range(40)
    ]
    source, data = tiny.save_rows(tmp_path / "raw.parquet", rows), tmp_path / "geo3k.parquet"
    assert main(["prepare", str(source), "--data-source", "hiyouga/geometry3k", "--out", str(data)]) == 0
    flags = [f"{MODEL}.path={save_family('qwen2_5_vl', tmp_path / 'model')}", "data.image_key=images"]
    flags += [f"data.train_files={data}", f"data.val_files={data}", f"{MODEL}.use_fused_kernels=True", *lora]
    flags += ["data.train_batch_size=32", f"{ACTOR}.ppo_mini_batch_size=16", "brorl.expert.key=target"]
    flags += [f"+{MODEL}.override_config.text_config.vocab_size=320"]
    command = dataclasses.replace(launch, env=launch.env | {"VERL_PLATFORM": ""}).command
    screen = " ".join(command(tmp_path / "run", *GRPO, *flags, "+method=adaptive", "brorl.rehearse=true").log.split())
    assert re.search(r"The rehearsal passed.* with maxrl and the loss vanilla, with \d experts", screen)
    assert "It pays a right answer of hiyouga/geometry3k (1, against 0.1 for a wrong one)" in screen
    assert "1 of 40 prompts tried of data.train_files are over data.max_prompt_length=1024" in screen
    assert "WILL NOT FIT" not in screen
