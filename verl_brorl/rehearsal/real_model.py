"""The real model's config, and the sizes that follow from it. No weights are read."""

import os
from dataclasses import dataclass
from typing import Any

import torch
from omegaconf import DictConfig, OmegaConf
from transformers import AutoConfig
from verl.utils.model import get_hf_auto_model_class, update_model_config

from verl_brorl.errors import UsageError


def read_config(model: DictConfig) -> Any:
    """`model` is verl's node for the actor's or the critic's. Its `override_config` applies."""
    source = local_or_hub(model.hf_config_path or model.path)
    overrides: Any = OmegaConf.to_container(model.override_config, resolve=True)
    try:
        config = AutoConfig.from_pretrained(source, trust_remote_code=model.trust_remote_code)
        update_model_config(config, overrides.get("model_config", overrides))
    except Exception as error:  # the hub and each architecture raise their own kinds
        raise UsageError(f"The config of {source} cannot be read: {' '.join(str(error).split())[:400]}") from error
    return config


def local_or_hub(name: str) -> str:
    if "://" in name:
        raise UsageError(f"{name} would be copied whole. Name a local folder with the model's config and tokenizer.")
    return os.path.expanduser(name)


@dataclass(frozen=True)
class ModelSizes:
    parameters: int
    in_experts: int  # of those parameters, in an MoE's routed experts
    layers: int
    hidden: int
    feed_forward: int  # the width that one token passes through
    vocabulary: int
    cache_width: int  # the numbers that a rollout server keeps for a token

    @classmethod
    def of(cls, config: Any, trust_remote_code: bool = False) -> "ModelSizes":
        with torch.device("meta"):
            model = get_hf_auto_model_class(config).from_config(
                config, attn_implementation="eager", trust_remote_code=trust_remote_code
            )
        text = config.get_text_config()

        def size(*names: str) -> int:
            return next((value for name in names if type(value := getattr(text, name, None)) is int), 0)

        hidden, layers, heads = size("hidden_size"), size("num_hidden_layers"), size("num_attention_heads")
        width = size("moe_intermediate_size", "intermediate_size") or 4 * hidden
        kinds = getattr(text, "layer_types", None) or getattr(text, "layers_block_type", None) or ["attention"] * layers
        keys = (size("num_key_value_heads") or heads) * (size("head_dim") or hidden // max(heads, 1))
        return cls(
            parameters=model.num_parameters(),
            in_experts=sum(weight.numel() for name, weight in model.named_parameters() if ".experts." in name),
            layers=layers,
            hidden=hidden,
            feed_forward=width * (size("num_experts_per_tok") or 1),
            vocabulary=size("vocab_size"),
            cache_width=sum("attention" in kind and "linear" not in kind for kind in kinds)
            * (size("kv_lora_rank") + size("qk_rope_head_dim") or 2 * keys),
        )
