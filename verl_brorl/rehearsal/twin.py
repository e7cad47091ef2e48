"""A twin: a model of a few small random layers, with a real model's architecture, vocabulary and tokenizer."""

import re
import shutil
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from transformers import PretrainedConfig
from verl.utils.model import get_hf_auto_model_class

from verl_brorl.errors import UsageError

_MOST_PARAMETERS = 20_000_000  # apart from the embedding and the head
# What tokenizers, processors and remote code are made of. They are copied, since saving them anew can change them.
_COPIED = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.py")
_WEIGHT_METADATA = ("config.json", "*.index.json", "adapter_config.json", "*quant*config.json")

_HIDDEN, _HEADS = 64, 2
_HEAD_DIM = _HIDDEN // _HEADS  # the least that vLLM takes
_FEWEST_LAYERS = 2
_DEPTHS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "depth")
_LAYER_KINDS = ("layer_types", "layers_block_type")
_LAYER_NUMBERS = re.compile(r".*(_layers|_indexes|_indices|_layer_ids|_layer_idx)")
# Keys that make layers differ by their number, and so the depth that has one of each kind is at most 1 above them.
_LAYER_RULES = re.compile(r"first_k_dense_replace|num_dense_layers|.*_layer_(offset|step|freq)|decoder_sparse_step")
# The first pattern that matches a key gives its largest value.
_LIMITS = {
    r"(out_|text_|vision_|audio_)?hidden_size|d_model|n_embd|embed_dim|projection_dim|output_dim": _HIDDEN,
    r".*(intermediate|ffn_hidden)_size.*|.*ffn_dim|n_inner|d_ff|moe_latent_size|mamba_d_ssm": 2 * _HIDDEN,
    r"mamba_(num|n)_heads": 2 * _HEADS,  # times their width, this is the hidden size at Mamba's expansion of 2
    r"qk_(rope|nope)_head_dim": _HEAD_DIM // 2,
    r".*head_dim|mamba_d_head|kv_channels|query_pre_attn_scalar|(q|kv|o)_lora_rank": _HEAD_DIM,
    r".*(attention|key|value|kv|_n|num)_heads|n_heads?": _HEADS,
    r"(moe_)?num_(local_)?experts|n_routed_experts": 4,
    r"(num_)?experts_per_tok(en)?|moe_(top_?)?k|top_k_experts": 2,
    r"n_groups?|topk_group|mamba_n_groups": 1,
    r"(ssm_)?state_size|mamba_d_state|hidden_size_per_layer_input": 16,
    r"(mamba_)?chunk_size": 128,  # no less: without its kernels, Nemotron-H is exact within the first chunk only
    r"num_kv_shared_layers": 0,
}
_DROPPED = ("quantization_config", "compression_config", "torch_dtype", "attn_implementation", "_name_or_path")


def save_twin(config: PretrainedConfig, source: str, folder: Path, trust_remote_code: bool = False) -> int:
    """Saves a tiny random model with this config's architecture to `folder`, and returns its number of parameters.

    `source` is the folder or Hub name of the tokenizer, whose files are copied.
    """
    try:
        small = type(config).from_dict(shrink_config(config.to_dict()))
        with torch.device("meta"):
            _require_small(_build_random_model(small, trust_remote_code))
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            model = _build_random_model(small, trust_remote_code)
    except Exception as error:  # each architecture checks its config in its own way
        cause = " ".join(str(error).split())[:300] or type(error).__name__
        raise UsageError(f"cannot build a small twin of this {config.model_type} model: {cause}") from error
    model.save_pretrained(folder)
    (folder / "generation_config.json").unlink(missing_ok=True)  # the real model may have none
    _copy_all_but_weights(source, folder)
    return model.num_parameters()


def _build_random_model(config: PretrainedConfig, trust_remote_code: bool) -> Any:
    auto_class = get_hf_auto_model_class(config)
    return auto_class.from_config(
        config, dtype=torch.float32, attn_implementation="eager", trust_remote_code=trust_remote_code
    )


def _require_small(model: Any) -> None:
    """Raises if the model has too many parameters outside its embedding and head."""
    vocabularies = [size for key, size in model.config.get_text_config().to_dict().items() if "vocab_size" in key]
    sizes = {name: p.numel() for name, p in model.named_parameters() if not any(n in vocabularies for n in p.shape)}
    if (total := sum(sizes.values())) > _MOST_PARAMETERS:
        raise ValueError(f"its layers still have {total:,} parameters, the most in {max(sizes, key=sizes.__getitem__)}")


def _copy_all_but_weights(source: str, folder: Path) -> None:
    """Copies the tokenizer, processor and code files of a local or Hub model to `folder`."""
    origin = Path(source).expanduser()
    if not origin.is_dir():
        try:
            origin = Path(snapshot_download(source, allow_patterns=list(_COPIED), ignore_patterns=["*.index.json"]))
        except Exception as error:  # the hub raises its own kinds
            raise UsageError(f"cannot read the tokenizer of {source}: {str(error).splitlines()[0]}") from error
    for pattern in (*_COPIED, "additional_chat_templates/*.jinja"):
        for path in origin.glob(pattern):
            if not any(fnmatch(path.name, name) for name in _WEIGHT_METADATA):
                target = folder / path.relative_to(origin)
                target.parent.mkdir(exist_ok=True)
                shutil.copyfile(path, target)


# Shrinks a model's config by the names of its keys, which the architectures of transformers largely share.


def shrink_config(config: dict[str, Any]) -> dict[str, Any]:
    """Returns a transformers config dict with few, narrow layers. The vocabulary and the context stay as they are."""
    small: dict[str, Any] = {
        key: shrink_config(value) if isinstance(value, dict) and key.endswith("config") else _cap_size(key, value)
        for key, value in (config | _keep_first_layers(config)).items()
        if key not in _DROPPED
    }
    if "dtype" in small:
        small["dtype"] = "float32"
    if 0 < _int_or_zero(config, "num_key_value_heads") < _int_or_zero(config, "num_attention_heads"):
        small["num_key_value_heads"] = 1
    if "qk_head_dim" in small and "qk_rope_head_dim" in small:
        small["qk_head_dim"] = small["qk_rope_head_dim"] + small["qk_nope_head_dim"]
    if small.get("qk_rope_head_dim") and "head_dim" in small:
        small["head_dim"] = small["qk_rope_head_dim"]
    if _head_dim(config):
        for key in {"rope_parameters", "rope_scaling"} & set(small):
            small[key] = _shrink_rope(small[key], _head_dim(small) / _head_dim(config))
    return small


def _cap_size(key: str, value: Any) -> Any:
    """Returns a config value capped at the tiny model's limit for its key, if there is one."""
    limit = next((limit for pattern, limit in _LIMITS.items() if re.fullmatch(pattern, key)), None)
    if limit is not None and isinstance(value, list):
        return [_cap_size(key, item) for item in value]
    return min(value, limit) if limit is not None and type(value) is int else value


def _int_or_zero(config: dict[str, Any], key: str) -> int:
    return value if type(value := config.get(key)) is int else 0


def _head_dim(config: dict[str, Any]) -> int:
    """Returns the width of an attention head, or 0 if the config does not give it."""
    heads = _int_or_zero(config, "num_attention_heads")
    return _int_or_zero(config, "head_dim") or (heads and _int_or_zero(config, "hidden_size") // heads)


def _keep_first_layers(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the config values that change when only the first layers stay: enough to have one of each kind."""
    depths = [_int_or_zero(config, key) for key in _DEPTHS] + [len(config.get(key) or ()) for key in _LAYER_KINDS]
    if (depth := next(filter(None, depths), 0)) <= _FEWEST_LAYERS:
        return {}
    by_layer = {
        key: value
        for key, value in config.items()
        if (isinstance(value, list) or (isinstance(value, str) and "pattern" in key))
        and len(value) == depth
        and "token" not in key
    }
    needed = [_FEWEST_LAYERS, *(_int_or_zero(config, key) + 1 for key in config if _LAYER_RULES.fullmatch(key))]
    for values in by_layer.values():
        needed += [values.index(kind) + 1 for kind in values if isinstance(kind, str) or kind in (0, 1)]
    kept = min(max(needed), depth)
    changes: dict[str, Any] = {key: kept for key in _DEPTHS if _int_or_zero(config, key)}
    for key, value in config.items():
        if key in by_layer:
            changes[key] = value[:kept]
        elif _LAYER_NUMBERS.fullmatch(key) and isinstance(value, list) and all(type(item) is int for item in value):
            changes[key] = sorted({min(number, kept - 1) for number in value})
    return changes


def _shrink_rope(rope: Any, ratio: float) -> Any:
    """Returns the rotary settings for heads that are narrower by `ratio`, with their lists of frequencies cut."""
    if not isinstance(rope, dict):
        return rope
    rope = {key: _shrink_rope(value, ratio) for key, value in rope.items()}
    if sections := rope.get("mrope_section"):
        later = [max(1, int(size * ratio)) for size in sections[1:]]
        rope["mrope_section"] = [round(sum(sections) * ratio) - sum(later), *later]
    for key in {"short_factor", "long_factor"} & set(rope):
        rope[key] = rope[key][: round(len(rope[key]) * ratio)]
    return rope
