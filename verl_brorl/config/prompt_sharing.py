"""Where `brorl.share_prompts` is exact, and what it saves."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from omegaconf import DictConfig, OmegaConf
from verl.utils.config import omega_conf_to_dataclass

from verl_brorl.config.derived import (
    has_own_reference,
    loss_sums_over_rows,
    padded_stages_cause,
    sequence_parallel_size,
)
from verl_brorl.errors import UsageError

WORTH_SAYING = 0.2  # a saving, as a share of the trained tokens


def saved_tokens(config: DictConfig, prompt: int, responses: Sequence[int], ranks: int = 1) -> int:
    """Estimates the tokens saved by computing one group's prompt once, if that many ranks share the group."""
    actor, shared = config.actor_rollout_ref.actor, prompt - 1
    if actor.use_dynamic_bsz:
        micro_batches = (sum(responses) + len(responses)) / max(1, actor.ppo_max_token_len_per_gpu - shared)
    else:
        micro_batches = len(responses) / (actor.ppo_micro_batch_size_per_gpu or 1)
    return shared * max(0, len(responses) - max(math.ceil(micro_batches), ranks))


def sharing_problems(config: DictConfig) -> Iterator[str]:
    """Yields a refusal for each setting under which prompts cannot be shared."""
    if config.brorl.share_prompts:
        yield from map(_refusal_message, _obstacles_in_settings(config))


def require_sharable_model(config: DictConfig, model: Any = None) -> None:
    """Refuses to share prompts in a model whose attention is not plain. `model` is its config, if that is at hand."""
    if config.brorl.share_prompts and (obstacles := list(_obstacles_in_model(config, model))):
        raise UsageError("\n".join(map(_refusal_message, obstacles)))


def can_share_prompts(config: DictConfig, model: Any = None) -> bool:
    """Returns whether the settings and the model would allow `brorl.share_prompts`."""
    return not (any(_obstacles_in_settings(config)) or any(_obstacles_in_model(config, model)))


def _refusal_message(obstacle: str) -> str:
    return f"brorl.share_prompts cannot work {obstacle}. Set brorl.share_prompts=false."


def _obstacles_in_settings(config: DictConfig) -> Iterator[str]:
    """Yields a phrase for each setting that rules out computing a group's prompt once."""
    node, device = config.actor_rollout_ref, config.trainer.device
    if device not in ("cuda", "cpu"):
        yield f"with trainer.device={device}, for which torch has no flash attention"
    for name in ("actor", "ref") if has_own_reference(config) else ("actor",):
        role, key = node[name], f"actor_rollout_ref.{name}"
        if role.strategy not in ("fsdp", "fsdp2"):
            yield f"with {key}.strategy={role.strategy}, since it is built for fsdp and fsdp2"
            return
        if sequence_parallel_size(role) > 1:
            yield f"with the ulysses_sequence_parallel_size of {key}, which would part a prompt from its rows"
        precision = OmegaConf.select(role, "fsdp_config.mixed_precision.param_dtype")
        if device == "cuda" and precision in ("fp32", "float32"):
            yield f"with float32 in {key}.fsdp_config.mixed_precision, since flash attention needs 16 bits on a GPU"
    if cause := padded_stages_cause(config):
        yield f"with {cause}, which needs verl's padded stages"
    if config.distillation.enabled:
        yield "with distillation.enabled, whose teacher's outputs are laid out by row"
    if not loss_sums_over_rows(node):
        yield "with a loss that depends on how rows are cut into micro-batches, which sharing changes"
    if node.rollout.n == 1 and not config.brorl.grow.max_n:
        yield "with actor_rollout_ref.rollout.n=1, where no rows share a prompt"
    if not node.actor.use_dynamic_bsz and node.actor.ppo_micro_batch_size_per_gpu == 1:
        yield "with actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=1, since only a micro-batch's rows share"


def _obstacles_in_model(config: DictConfig, model: Any) -> Iterator[str]:
    """Yields a phrase for each feature of the model's architecture that rules out computing a prompt once."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING  # which is slow to import

    node = config.actor_rollout_ref.model
    model = model or omega_conf_to_dataclass(node).hf_config
    if model.get_text_config() is not model or hasattr(model, "vision_config"):
        yield "in a model that also reads images or sound"
        return
    architecture = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(model), None)
    has_own_code = node.trust_remote_code and "AutoModelForCausalLM" in getattr(model, "auto_map", {})
    kinds = set(getattr(model, "layer_types", None) or ())
    if getattr(architecture, "_is_stateful", False) or kinds - {"full_attention", "sliding_attention"}:
        yield "in a model with recurrent, convolutional or chunked layers, which would not see the shared prompt alone"
    elif has_own_code or not (architecture and architecture.is_backend_compatible()):
        yield "in a model that does not use transformers' attention interface"
    window = getattr(model, "sliding_window", None) if not kinds or "sliding_attention" in kinds else None
    if window and window < config.data.max_prompt_length + config.data.max_response_length:
        yield f"in a model whose sliding window of {window:,} tokens is shorter than a row may be"
    for name in ("attn_logit_softcapping", "attention_dropout", "attn_pdrop", "kv_lora_rank"):
        if getattr(model, name, None):
            yield f"in a model with {name}={getattr(model, name)}, since the shared attention has no such feature"
