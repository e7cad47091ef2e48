"""The estimate, against figures worked out by hand from benchmarks/README.md and from the models' published sizes."""

import dataclasses

import pytest
from transformers import Qwen2Config, Qwen3MoeConfig

from support.commands import GRPO
from verl_brorl.rehearsal.estimate import CARD, GIB, ModelSizes, estimate
from verl_brorl.rehearsal.run import _describe_estimate

pytestmark = pytest.mark.costly

ACTOR, MODEL, ROLLOUT = (f"actor_rollout_ref.{part}" for part in ("actor", "model", "rollout"))
SEVEN_B = ModelSizes(7_615_616_512, 0, 28, 3584, 18944, 152_064, 28 * 2 * 512)
P = SEVEN_B.parameters
GATHERED = 8 * 152_064 * 3584 + 6 * (P - 2 * 152_064 * 3584) / 28
ONE_B = ModelSizes(1_777_088_000, 0, 28, 1536, 8960, 151_936, 28 * 2 * 256)
FOURTEEN_B = ModelSizes(14_770_033_664, 0, 48, 5120, 13824, 152_064, 48 * 2 * 1024)
SEVENTY_B = ModelSizes(72_706_203_648, 0, 80, 8192, 29568, 152_064, 80 * 2 * 1024)
CPU_ADAM = f"{ACTOR}.optim.override_optimizer_config.optimizer_"
OFFLOADED = f"{ACTOR}.fsdp_config.param_offload=true {ACTOR}.fsdp_config.optimizer_offload=true"
SIXTEEN_ROWS = (
    f"{ACTOR}.use_dynamic_bsz=false {ACTOR}.ppo_micro_batch_size_per_gpu=16 data.max_response_length=1024 "
    f"{ROLLOUT}.log_prob_micro_batch_size_per_gpu=16 actor_rollout_ref.ref.log_prob_micro_batch_size_per_gpu=16"
)
# Runs that are published as fitting 80 GB cards: DeepScaleR's, and three of verl's docs/perf/device_tuning.rst.
PUBLISHED = {
    "DeepScaleR": (
        ONE_B,
        f"{ACTOR}.ppo_max_token_len_per_gpu=32768 {ACTOR}.entropy_coeff=0.001 data.max_response_length=24576 "
        f"{ACTOR}.ppo_mini_batch_size=64 {ROLLOUT}.n=16 {ROLLOUT}.gpu_memory_utilization=0.85 "
        f"{ROLLOUT}.tensor_model_parallel_size=1",
    ),
    "7B on 2": (SEVEN_B, f"{OFFLOADED} {SIXTEEN_ROWS} trainer.n_gpus_per_node=2"),
    "14B on 4": (
        FOURTEEN_B,
        f"{OFFLOADED} {SIXTEEN_ROWS} trainer.n_gpus_per_node=4 {ROLLOUT}.tensor_model_parallel_size=4",
    ),
    "70B on 32": (
        SEVENTY_B,
        f"{OFFLOADED} {ACTOR}.ppo_max_token_len_per_gpu=24000 trainer.nnodes=4 {ROLLOUT}.tensor_model_parallel_size=16 "
        "data.max_prompt_length=512 data.max_response_length=512",
    ),
}


def test_sizes_are_read_from_the_config():
    sizes = {"hidden_size": 3584, "intermediate_size": 18944, "num_attention_heads": 28, "num_key_value_heads": 4}
    config = Qwen2Config(vocab_size=152_064, num_hidden_layers=28, architectures=["Qwen2ForCausalLM"], **sizes)
    assert ModelSizes.from_hf_config(config) == SEVEN_B
    sizes = {"hidden_size": 2048, "num_hidden_layers": 48, "num_attention_heads": 32, "head_dim": 128}
    mixture = ModelSizes.from_hf_config(Qwen3MoeConfig(architectures=["Qwen3MoeForCausalLM"], **sizes))  # Qwen3-30B-A3B
    assert (round(mixture.parameters / 1e9, 1), mixture.in_experts) == (30.5, 48 * 128 * 3 * 2048 * 768)
    assert mixture.feed_forward == 8 * 768


def test_rl_plus_fits_its_papers_model_on_eight_cards(recipe_with):
    needs = estimate(recipe_with("rl_plus"), SEVEN_B)
    sizes = (needs.state, needs.activations, needs.logits, *needs.training, *needs.generation)
    assert (needs.tokens, [round(size / GIB, 1) for size in sizes]) == (9216, [19.5, 4.7, 17.0, 15.2, 47.2, 17.5, 59.7])
    assert needs.cached_rollouts == pytest.approx((2 * 39.5 * GIB - 2 * P) / (57_344 * 9216))


def verdicts(config, model):
    lines = _describe_estimate(config, estimate(config, model), 0)
    return lines["GPU, training"], lines["GPU, rollouts"]


@pytest.mark.parametrize("name", PUBLISHED)
def test_no_published_run_is_told_that_it_will_not_fit(recipe_with, name):
    model, flags = PUBLISHED[name]
    config = recipe_with("plugin", *GRPO, *flags.split())
    print(name, *verdicts(config, model), sep="\n")
    assert "WILL NOT FIT" not in " ".join(verdicts(config, model))


@pytest.mark.parametrize(
    ("model", "flags", "line"),
    [
        (SEVENTY_B, f"{OFFLOADED} {ROLLOUT}.tensor_model_parallel_size=8", 0),
        (SEVEN_B, f"{OFFLOADED} trainer.n_gpus_per_node=1 {ROLLOUT}.tensor_model_parallel_size=1", 0),
        (ONE_B, f"{SIXTEEN_ROWS} {ACTOR}.ppo_micro_batch_size_per_gpu=640", 0),
        (SEVENTY_B, f"{OFFLOADED} trainer.nnodes=8 {ROLLOUT}.tensor_model_parallel_size=1", 1),
    ],
    ids=["70B on 8", "7B on 1", "640 rows at once", "70B in one server"],
)
def test_one_that_surely_cannot_is(recipe_with, model, flags, line):
    said = verdicts(recipe_with("plugin", *GRPO, *flags.split()), model)
    assert "THIS WILL NOT FIT" in said[line]


def test_an_optimiser_that_may_keep_less_is_given_the_benefit_of_the_doubt(recipe_with):
    flags = (f"{ACTOR}.optim.optimizer=AdamW8bit", "trainer.n_gpus_per_node=1", *OFFLOADED.split())
    assert "It may or may not fit" in verdicts(recipe_with("plugin", *GRPO, *flags), SEVEN_B)[0]


def test_between_the_two_ends_it_does_not_know(recipe_with):
    config = recipe_with("rl_plus", f"{ACTOR}.ppo_max_token_len_per_gpu=32768")
    assert estimate(config, SEVEN_B).training.high > CARD
    assert "It may or may not fit" in verdicts(config, SEVEN_B)[0]


def test_the_advice_allows_for_gpus_that_share_a_row(recipe_with):
    flags = (f"{ACTOR}.ulysses_sequence_parallel_size=2", f"{ACTOR}.ppo_max_token_len_per_gpu=16384")
    assert "down to 8192" in verdicts(recipe_with("brorl", "trainer.nnodes=8", *flags), SEVEN_B)[0]


def test_tied_embeddings_and_images_need_host_memory(recipe_with):
    config, tied = recipe_with("rl_plus"), dataclasses.replace(SEVEN_B, ties_embeddings=True)
    plain = estimate(config, SEVEN_B).host
    assert estimate(config, tied).host - plain == pytest.approx(7 * 4 * P)
    assert estimate(config, SEVEN_B, media_bytes=1000).host - plain == pytest.approx(128 * 8 * 1000)


@pytest.mark.parametrize(
    ("recipe", "flags", "name", "value"),
    [
        ("rl_plus", "", "checkpoint", 12 * P),
        ("brorl", "", "checkpoint", 16 * P),
        ("[brorl,megatron]", "", "checkpoint", 16 * P),
        ("rl_plus", f"{ACTOR}.checkpoint.save_contents=[model,hf_model]", "checkpoint", 8 * P),
        ("adaptive", f"{MODEL}.lora_rank=8", "checkpoint", 4 * P),
        ("adaptive", f"{MODEL}.lora_rank=8", "state", 4 * P / 8 + GATHERED),
        ("rl_plus", f"trainer.nnodes=4 {ACTOR}.fsdp_config.fsdp_size=16", "state", P + GATHERED),
        ("rl_plus", f"{ACTOR}.fsdp_config.optimizer_offload=true", "generation", (P + 2 / 3 * P + GIB, 45.5 * GIB + P)),
        ("[rl_plus,megatron]", f"{CPU_ADAM}cpu_offload=true {CPU_ADAM}offload_fraction=1", "state", 6 * P),
        ("rl_plus", f"{ACTOR}.fsdp_config.use_torch_compile=false", "logits", 26 * 9216 * 152_064),
        ("brorl", "", "logits", 8 * 20_480 * 152_064),
        ("[rl_plus,megatron]", f"{ACTOR}.megatron.tensor_model_parallel_size=2", "state", 3 * P + 1.5 * P),
        ("[rl_plus,megatron]", f"{ACTOR}.megatron.tensor_model_parallel_size=2", "logits", 8 * 9216 * 152_064),
        ("rl_plus", f"{MODEL}.use_fused_kernels=true", "logits", 13 * 512 * 152_064),
        ("rl_plus", f"{ACTOR}.use_dynamic_bsz=false {ACTOR}.ppo_micro_batch_size_per_gpu=4", "tokens", 4 * 9216),
        ("rl_plus", f"{ROLLOUT}.log_prob_max_token_len_per_gpu=30000", "tokens", 30_000),
        ("brorl", f"{ACTOR}.ulysses_sequence_parallel_size=4", "logits", 8 * 5120 * 152_064),
        ("[brorl,megatron]", f"{ACTOR}.megatron.context_parallel_size=2", "tokens", 10_240),
        ("brorl", "trainer.nnodes=8", "stored_tokens", 32 * 65_536 * 16_384 / 8),
        ("brorl", "", "most_rollouts", 20 * 65_536),
        ("adaptive", "", "usual_rollouts", 5120),
        ("adaptive", "brorl.grow.budget=1", "most_rollouts", 8192),
        ("grpo", "brorl.expert.own=true brorl.expert.use=prefix", "most_rollouts", 2 * 128 * 8),
    ],
)
def test_each_term_follows_its_keys(recipe_with, recipe, flags, name, value):
    assert getattr(estimate(recipe_with(recipe, *flags.split()), SEVEN_B), name) == pytest.approx(value)


def test_offloading_moves_the_state_to_the_host_and_a_critic_adds_its_own(recipe_with):
    plain = estimate(recipe_with("rl_plus"), SEVEN_B)
    flags = (f"{ACTOR}.fsdp_config.{key}=true" for key in ("param_offload", "optimizer_offload"))
    assert estimate(recipe_with("rl_plus", *flags), SEVEN_B).host - plain.host == pytest.approx(16 * P)
    assert estimate(recipe_with("rl_plus"), SEVEN_B, SEVEN_B).checkpoint == 2 * plain.checkpoint
