"""On one GPU: the actor's gradient beside the oracle's, and its peak memory beside a rehearsal's estimate.

It runs the plugin's stages and model worker on verl's FSDP engines in one process, with no Ray and no rollout server.
The models have Qwen2.5's shapes, and nothing is downloaded. Further flags go to verl. benchmarks/README.md gives the
method. So far it has run only on a CPU, with `VERL_PLATFORM=cpu` and `--model tiny`, where it measures no memory.
"""

import argparse
import os
import random
import sys
import tempfile
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from one_rank import ACTOR, DEVICE, MODEL, REF, ROLLOUT, compose, join_ranks, make_row, release, report, started
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM, Qwen2Config
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.device import set_expandable_segments
from verl.workers.utils.losses import ppo_loss

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import tiny
from support.oracle import PLAIN_SGD, Method
from verl_brorl.rehearsal.estimate import GIB, ModelSizes, estimate
from verl_brorl.training.ranks.shards import copy_shards, local_shards

SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SHAPES = {  # those sizes, the vocabulary, and whether the head is the embedding
    "tiny": (32, 64, 2, 2, 1, 64, True),
    "0.5B": (896, 4864, 24, 14, 2, 151_936, True),
    "1.5B": (1536, 8960, 28, 12, 2, 151_936, False),  # as DeepSeek-R1's distill of it
    "3B": (2048, 11_008, 36, 16, 2, 151_936, True),
    "7B": (3584, 18_944, 28, 28, 4, 152_064, False),
}


def random_model(name, dtype):
    *sizes, vocabulary, is_tied = SHAPES[name]
    config = Qwen2Config(**dict(zip(SIZES, sizes, strict=True)), vocab_size=vocabulary, tie_word_embeddings=is_tied)
    torch.manual_seed(0)
    with torch.device(DEVICE):
        return AutoModelForCausalLM.from_config(config, dtype=dtype)


def save(model, folder):
    model.save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)


# The gradient


def token_statistics(model, row):
    ids = torch.tensor([row["prompt"] + row["output"]], device=DEVICE)
    log_probs = model(ids).logits[0, len(row["prompt"]) - 1 : -1].log_softmax(-1)
    return log_probs[range(len(log_probs)), list(row["output"])].exp(), -(log_probs.exp() * log_probs).sum(-1)


PROMPTS, N, LETTERS = 4, 7, 60
RATE = 2.0**14  # so that the step dwarfs the rounding of float32 weights
# KL and entropy are strong enough that a wrong weight on either would show in bfloat16.
COMMON = Method(clip=(0.8, 1.28), kl=0.5, entropy=0.2, token_mean=True, statistics=token_statistics)
LOSSES = {
    "stock": (COMMON, "brorl", "algorithm.adv_estimator=grpo", "algorithm.norm_adv_by_std_in_grpo=false"),
    "mis": (
        replace(COMMON, share=0.25, subsampled=True),
        "brorl_plus",
        "brorl.expert.share=0.25",
        "brorl.train_fraction=0.55",
    ),
    "supervised": (
        replace(COMMON, maxrl=True, whole_groups=True, train_rows=2, ratio="supervised", gamma=0),
        "adaptive",
        "brorl.expert.key=target",
        "brorl.grow.train_rows=2",
    ),
}
LEFT_OUT = {"KL": {"kl": 0}, "entropy": {"entropy": 0}, "exploration weight": {"gamma": 0}, "MIS": {"ratio": "none"}}
PADDING = {
    "packed": (f"{MODEL}.use_remove_padding=true",),
    "padded": (f"{MODEL}.use_remove_padding=false",),
    "fused": (f"{MODEL}.use_remove_padding=true", f"{MODEL}.use_fused_kernels=true"),
    "shared": ("brorl.share_prompts=true", f"{MODEL}.enable_gradient_checkpointing=true"),
    "shared and fused": ("brorl.share_prompts=true", f"{MODEL}.use_fused_kernels=true"),
}


def text(rng, length):
    """Each token is 1 to 4 above the one before. Those steps are so unequal that probabilities have a wide range."""
    tokens = [rng.randrange(LETTERS)]
    for step in rng.choices([1, 2, 3, 4], [70, 20, 8, 2], k=length - 1):
        tokens.append((tokens[-1] + step) % LETTERS)
    return tuple(token + 1 for token in tokens)


def save_taught_models(name, folder):
    """A random model finds every token so unlikely that MIS has no gradient. The reference has learnt for less long."""
    model, rng = random_model(name, torch.float32), random.Random(0)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2 if name == "tiny" else 1e-4)
    for role, steps in ("reference", 40), ("actor", 30):
        for _ in range(steps):
            ids = torch.tensor([text(rng, 128) for _ in range(8)], device=DEVICE)
            with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE != "cpu"):
                loss = model(ids, labels=ids).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        save(model, folder / role)
        report(f"the {role}'s loss on the text is {loss.item():.2f}")


def draw_groups(loss):
    """Groups differ in size. Each has a right and a wrong rollout, or else an expert that ends an unsolved one."""
    rng, groups = random.Random(1), []
    for group in range(PROMPTS):
        size, prompt = N + group % 2, text(rng, rng.randint(16, 32))
        has_expert = loss == "mis" or (loss == "supervised" and group % 2 == 1)
        rate = 0 if loss == "supervised" and has_expert else 0.4
        rights = [False, *(rng.random() < rate for _ in range(size - 2)), True]
        rows = [make_row(prompt, text(rng, rng.randint(8, 128)), is_right, False) for is_right in rights]
        rows[-1]["is_expert"] = has_expert
        groups.append(rows)
    return groups


def flat(tensors):
    return torch.cat([(each.full_tensor() if isinstance(each, DTensor) else each).flatten() for each in tensors])


def distance(actual, expected):
    actual = actual.double()
    error, cosine = (actual - expected).norm() / expected.norm(), actual @ expected / actual.norm() / expected.norm()
    return f"error {error:.1e}, cosine {cosine:.6f}"


def gradient(options, flags, folder):
    save_taught_models(options.model, folder)
    actor, reference = (
        AutoModelForCausalLM.from_pretrained(folder / role).to(DEVICE, torch.float64) for role in ("actor", "reference")
    )
    names, expected = [name for name, _ in actor.named_parameters()], {}

    def oracle(method, groups):
        loss = method.loss(actor, actor, reference.requires_grad_(False), groups, N)
        return flat(torch.autograd.grad(loss, list(actor.parameters())))

    def measure(rank, config, loss):
        def weights():
            by_name = rank.engine.module.state_dict()
            return flat(by_name[name].to(DEVICE) for name in names)

        groups, before = draw_groups(loss), weights()
        shards = {name: shard.clone() for name, shard in local_shards(rank.engine.module).items()}
        verls = partial(ppo_loss, config=omega_conf_to_dataclass(config.actor_rollout_ref.actor))
        rank.step(config, groups, verls if loss == "stock" else None)
        actual = (before - weights()) / RATE
        copy_shards(shards, local_shards(rank.engine.module))
        if loss not in expected:
            expected[loss] = oracle(LOSSES[loss][0], groups)
            for term, change in LEFT_OUT.items() if loss == "mis" else ():
                other = oracle(replace(LOSSES[loss][0], **change), groups)
                report(f"the oracle of mis without {term}: {distance(other, expected[loss])}")
        return distance(actual, expected[loss])

    common = (
        *PLAIN_SGD,
        f"{ACTOR}.optim.lr={RATE}",
        f"{ACTOR}.kl_loss_coef={COMMON.kl}",
        f"{ACTOR}.entropy_coeff={COMMON.entropy}",
        f"{ACTOR}.ppo_max_token_len_per_gpu=512",
        f"{ACTOR}.ppo_mini_batch_size={PROMPTS}",
        f"{MODEL}.path={folder}/actor",
        f"{ROLLOUT}.n={N}",
        f"data.train_batch_size={PROMPTS}",
    )
    for strategy, padding, dtype in product(("fsdp", "fsdp2"), PADDING, ("fp32", "bf16")):
        if "shared" in padding and (DEVICE, dtype) == ("cuda", "fp32"):  # flash attention needs 16 bits there
            continue
        engine = (f"{ACTOR}.strategy={strategy}", *PADDING[padding])
        engine += tuple(f"+{role}.fsdp_config.mixed_precision={{param_dtype:{dtype}}}" for role in (ACTOR, REF))
        configs = {loss: compose(recipe, *common, *engine, *own, *flags) for loss, (_, recipe, *own) in LOSSES.items()}
        with started(configs["stock"], folder / "reference") as rank:
            for loss, config in configs.items():
                report(f"{strategy}, {padding}, {dtype}, {loss}: {measure(rank, config, loss)}")
            if padding == "packed":
                with mock.patch("verl_brorl.core.scale_gradient", lambda values, weights: values):
                    report(
                        f"{strategy}, {padding}, {dtype}, BROKEN row weights: {measure(rank, configs['mis'], 'mis')}"
                    )


# Memory

VARIANTS = {  # a case joins some with commas
    "plain": (),
    "bonus": (f"{ACTOR}.entropy_coeff=0.001",),
    "reference": (f"{ACTOR}.use_kl_loss=true",),
    "fused": (f"{MODEL}.use_fused_kernels=true",),
    "no-checkpointing": (f"{MODEL}.enable_gradient_checkpointing=false",),
    "no-compile": (f"{ACTOR}.fsdp_config.use_torch_compile=false",),
    "padded": (f"{MODEL}.use_remove_padding=false",),
    "temperature": (f"{ROLLOUT}.temperature=0.8",),
    "fsdp2": (f"{ACTOR}.strategy=fsdp2",),
    "lora": (f"{MODEL}.lora_rank=32",),
    "shared": ("brorl.share_prompts=true",),
    "no-flash": (),  # as without flash-attn's cross-entropy
}
CASES = ["plain", "bonus", "fused", "fused,bonus", "no-checkpointing", "shared"]


def memory(options, flags, folder):
    save(random_model(options.model, torch.bfloat16), folder)
    release()
    sizes, rng = ModelSizes.from_hf_config(Qwen2Config.from_pretrained(folder)), random.Random(0)
    common = (
        f"{MODEL}.path={folder}",
        f"{ACTOR}.entropy_coeff=0",
        f"{ROLLOUT}.n=3",
        "data.train_batch_size=1",
        f"trainer.n_gpus_per_node={options.ranks}",
    )

    def step(rank, config, tokens):
        """Each row, or each four that share their prompt, fill a micro-batch. Later ones add to a gradient."""
        rank.options = {"max_token_len_per_gpu": tokens}
        prompt, rows = text(rng, tokens // 2), 3 * (4 if config.brorl.share_prompts else 1)
        responses = [text(rng, (tokens - len(prompt)) * 3 // rows - 1) for _ in range(rows)]
        rank.step(config, [[make_row(prompt, each, n > 0, n == 2) for n, each in enumerate(responses)]])

    for case in options.cases:
        own = [flag for variant in case.split(",") for flag in VARIANTS[variant]]
        config = compose("rl_plus", *common, *own, *flags)
        os.environ["VERL_DISABLE_FLASH_ATTN_CE"] = str(int("no-flash" in case))
        if (left := torch.cuda.memory_allocated() / GIB) > 0.25:
            report(f"WARNING: the figures below include {left:.1f} GiB that an earlier case has left")
        set_expandable_segments(False)
        with started(config) as rank:
            set_expandable_segments(True)  # as verl does once it has sent the weights to the servers
            step(rank, config, 256)  # Adam makes its state in the first step
            assert rank.engine.optimizer.state, "verl skipped the step, since the gradient was not finite"
            for tokens in options.tokens:
                config.actor_rollout_ref.actor.ppo_max_token_len_per_gpu = tokens
                line = f"{options.model} on {options.ranks}, {case}, {tokens} tokens: "
                line += f"estimate {estimate(config, sizes).training / GIB:.1f}"
                release()
                try:
                    step(rank, config, tokens)
                except torch.OutOfMemoryError:
                    report(f"{line}; out of memory")
                    break
                peaks = {name: " / ".join(f"{size / GIB:.2f}" for size in each) for name, each in rank.peaks.items()}
                report("; ".join([line, *(f"{name} {each}" for name, each in peaks.items())]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    checks = parser.add_subparsers(required=True)
    of_gradient = checks.add_parser("gradient", help="prints the relative error and the cosine")
    of_gradient.set_defaults(check=gradient, ranks=1)
    of_memory = checks.add_parser("memory", help="prints GiB: allocated / reserved / by nvidia-smi")
    of_memory.set_defaults(check=memory)
    of_memory.add_argument("--ranks", type=int, default=1, help="that share the weights. Only the first is real")
    of_memory.add_argument("--tokens", type=int, nargs="+", default=[4096, 9216, 16_384], help="in a micro-batch")
    of_memory.add_argument("--cases", nargs="+", default=CASES, help=f"each joins some of {', '.join(VARIANTS)}")
    for each in of_gradient, of_memory:
        each.add_argument("--model", choices=SHAPES, default="0.5B")
    options, flags = parser.parse_known_args()
    join_ranks(options.ranks)
    report(f"{torch.cuda.get_device_name() if DEVICE == 'cuda' else DEVICE}, torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as name, redirect_stdout(sys.stderr):  # verl prints much
        options.check(options, flags, Path(name))
    dist.destroy_process_group()
