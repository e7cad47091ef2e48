"""Commands as verl's users write them. `GRPO` has the settings of verl's own example for GSM8K."""

import io

import numpy as np
from PIL import Image

ACTOR, ROLLOUT, MODEL, REF = (f"actor_rollout_ref.{part}" for part in ("actor", "rollout", "model", "ref"))
GRPO = (
    "algorithm.adv_estimator=grpo",
    "algorithm.use_kl_in_reward=False",
    "data.train_batch_size=1024",
    "data.max_prompt_length=1024",
    "data.max_response_length=2048",
    "data.filter_overlong_prompts=True",
    "data.truncation=error",
    f"{MODEL}.use_remove_padding=True",
    f"{MODEL}.enable_gradient_checkpointing=True",
    f"{ACTOR}.optim.lr=1e-6",
    f"{ACTOR}.ppo_mini_batch_size=256",
    f"{ACTOR}.use_dynamic_bsz=True",
    f"{ACTOR}.ppo_max_token_len_per_gpu=24576",
    f"{ACTOR}.use_kl_loss=True",
    f"{ACTOR}.kl_loss_coef=0.001",
    f"{ACTOR}.kl_loss_type=low_var_kl",
    f"{ACTOR}.entropy_coeff=0",
    f"{ROLLOUT}.name=vllm",
    f"{ROLLOUT}.tensor_model_parallel_size=2",
    f"{ROLLOUT}.gpu_memory_utilization=0.6",
    f"{ROLLOUT}.n=5",
    f"{REF}.fsdp_config.param_offload=True",
    "trainer.n_gpus_per_node=8",
    "trainer.nnodes=1",
    "trainer.save_freq=20",
    "trainer.test_freq=5",
    "trainer.total_epochs=15",
)
LORA = (f"{MODEL}.lora_rank=64", f"{MODEL}.lora_alpha=32", f"{ROLLOUT}.load_format=safetensors")
REWARD_MODEL = (
    "reward.reward_model.enable=True",
    "reward.reward_model.model_path=some/judge",
    "reward.reward_model.rollout.name=vllm",
)
OWN_POOL = ("reward.reward_model.enable_resource_pool=True", "reward.reward_model.nnodes=1")


def search_r1_row(number):
    """As verl's script for Search-R1 writes it."""
    gold = {"target": [f"City {number}", f"Town {number}"]}
    return {
        "data_source": "searchR1_nq",
        "prompt": [{"role": "user", "content": f"Answer in <answer> tags. Where is tower {number}?"}],
        "reward_model": {"ground_truth": gold, "style": "rule"},
        "extra_info": {"index": number},
    }


def png(seed, size=(56, 56)):
    """The bytes of an image of noise."""
    pixels = np.random.default_rng(seed).integers(0, 256, (*size, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "png")
    return file.getvalue()
