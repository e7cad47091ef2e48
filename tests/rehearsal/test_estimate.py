"""The estimate, against figures worked out by hand from benchmarks/README.md and from the models' published sizes."""

import pytest
from transformers import Qwen2Config, Qwen3MoeConfig

from verl_brorl.rehearsal.estimate import CARD, GIB, ModelSizes, estimate

pytestmark = pytest.mark.costly

ACTOR, MODEL, ROLLOUT = (f"actor_rollout_ref.{part}" for part in ("actor", "model", "rollout"))
SEVEN_B = ModelSizes(7_615_616_512, 0, 28, 3584, 18944, 152_064, 28 * 2 * 512)
P = SEVEN_B.parameters


def test_sizes_are_read_from_the_config():
    sizes = {"hidden_size": 3584, "intermediate_size": 18944, "num_attention_heads": 28, "num_key_value_heads": 4}
    config = Qwen2Config(vocab_size=152_064, num_hidden_layers=28, architectures=["Qwen2ForCausalLM"], **sizes)
    assert ModelSizes.of(config) == SEVEN_B
    sizes = {"hidden_size": 2048, "num_hidden_layers": 48, "num_attention_heads": 32, "head_dim": 128}
    mixture = ModelSizes.of(Qwen3MoeConfig(architectures=["Qwen3MoeForCausalLM"], **sizes))  # Qwen3-30B-A3B
    assert (round(mixture.parameters / 1e9, 1), mixture.in_experts) == (30.5, 48 * 128 * 3 * 2048 * 768)
    assert mixture.feed_forward == 8 * 768


def test_rl_plus_fits_its_papers_model_on_eight_cards(recipe_with):
    needs = estimate(recipe_with("rl_plus"), SEVEN_B)
    sizes = (needs.state, needs.activations, needs.logits, needs.training, needs.generation)
    assert (needs.tokens, [round(size / GIB, 1) for size in sizes]) == (9216, [18.2, 4.7, 33.9, 62.8, 59.7])
    assert needs.cached_rollouts == pytest.approx((2 * 39.5 * GIB - 2 * P) / (57_344 * 9216))
    assert estimate(recipe_with("rl_plus", f"{ACTOR}.ppo_max_token_len_per_gpu=13312"), SEVEN_B).training > CARD


@pytest.mark.parametrize(
    ("recipe", "flags", "name", "value"),
    [
        ("rl_plus", "", "checkpoint", 12 * P),
        ("brorl", "", "checkpoint", 16 * P),
        ("[brorl,megatron]", "", "checkpoint", 16 * P),
        ("rl_plus", f"{ACTOR}.checkpoint.save_contents=[model,hf_model]", "checkpoint", 8 * P),
        ("adaptive", f"{MODEL}.lora_rank=8", "checkpoint", 4 * P),
        ("adaptive", f"{MODEL}.lora_rank=8", "state", 4 * P / 8 + 8 * 152_064 * 3584),
        ("rl_plus", f"trainer.nnodes=4 {ACTOR}.fsdp_config.fsdp_size=16", "state", P + 8 * 152_064 * 3584),
        ("rl_plus", f"{ACTOR}.fsdp_config.optimizer_offload=true", "generation", 45.5 * GIB + P),
        ("[rl_plus,megatron]", f"{ACTOR}.megatron.tensor_model_parallel_size=2", "state", 3 * P + 1.5 * P),
        ("[rl_plus,megatron]", f"{ACTOR}.megatron.tensor_model_parallel_size=2", "logits", 8 * 9216 * 152_064),
        ("rl_plus", f"{MODEL}.use_fused_kernels=true", "logits", 26 * 512 * 152_064),
        ("rl_plus", f"{ACTOR}.use_dynamic_bsz=false {ACTOR}.ppo_micro_batch_size_per_gpu=4", "tokens", 4 * 9216),
        ("rl_plus", f"{ROLLOUT}.log_prob_max_token_len_per_gpu=30000", "tokens", 30_000),
        ("brorl", "trainer.nnodes=8", "stored_tokens", 32 * 65_536 * 16_384 / 8),
        ("brorl", "", "most_rollouts", 20 * 65_536),
        ("adaptive", "brorl.grow.budget=0.25", "usual_rollouts", 5120),
        ("adaptive", "brorl.grow.budget=0.25", "most_rollouts", 7168),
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
