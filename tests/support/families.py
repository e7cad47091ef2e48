"""Folders that look like the model families' own, but for the weights, which they lack, and the ordinary tokens.

Each has a config of real size, the family's stop tokens, and a tokenizer with one token a byte. The family's added
tokens follow the bytes, so their ids are not the real ones. Ids of the vocabulary beyond them decode to nothing.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

PUBLIC_DATA = Path(__file__).parents[3] / "shared" / "data"
R1_BOS, R1_EOS = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"  # noqa: RUF001
R1_USER, R1_ASSISTANT = "<｜User｜>", "<｜Assistant｜>"  # noqa: RUF001
R1_OUTPUT, R1_OUTPUT_END = "<｜tool▁output▁begin｜>", "<｜tool▁output▁end｜>"  # noqa: RUF001

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CHATML_WITH_IMAGES = CHATML.replace(
    "{{ m.content }}",
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}",
)
# As in R1's own: earlier thinking is removed, a tool call's arguments must be text, and a tool's output is followed by
# the model's words with no opening of a turn.
R1_STYLE = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'system' %}{{ m.content }}"
    "{% elif m.role == 'user' %}" + R1_USER + "{{ m.content }}"
    "{% elif m.role == 'tool' %}" + R1_OUTPUT + "{{ m.content }}" + R1_OUTPUT_END + ""
    "{% else %}" + R1_ASSISTANT + "{{ (m.content or '').split('</think>')[-1] }}"
    "{% for call in m.tool_calls or [] %}{{ call.function.name + ' ' + call.function.arguments }}{% endfor %}"
    "{{ eos_token }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt and messages[-1].role != 'tool' %}" + R1_ASSISTANT + "<think>\n{% endif %}"
)


@dataclass(frozen=True)
class Family:
    config: dict
    public_template: str
    named: dict  # the tokenizer's eos_token and the like
    stops: tuple  # of generation_config.json
    end_of_turn: str  # what the chat model writes after its answer
    special: str = ""  # further added tokens, which decoding for the reward removes
    plain: str = ""  # added tokens that it keeps
    adds_bos: bool = False
    own_template: str | None = None
    files: dict = field(default_factory=dict)


def _sizes(architecture, model_type, vocabulary, context, layers, hidden, intermediate, heads, kv_heads, **others):
    return {
        "architectures": [architecture],
        "model_type": model_type,
        "dtype": "bfloat16",
        "vocab_size": vocabulary,
        "max_position_embeddings": context,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
    } | others


_QWEN2 = _sizes("Qwen2ForCausalLM", "qwen2", 151936, 32768, 28, 1536, 8960, 12, 2, rope_theta=1e6)
_LLAMA = _sizes("LlamaForCausalLM", "llama", 128256, 131072, 32, 4096, 14336, 32, 8, rope_theta=5e5) | {
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    }
}
_QWEN3_5_TEXT = _sizes("Qwen3_5ForCausalLM", "qwen3_5_text", 248320, 262144, 32, 4096, 12288, 16, 4, head_dim=256) | {
    "full_attention_interval": 4,
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10],
    },
}
_QWEN_PATCHES = {"patch_size": 16, "temporal_patch_size": 2, "merge_size": 2, "processor_class": "Qwen3VLProcessor"}
_QWEN = {
    "named": {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"},
    "stops": ("<|im_end|>", "<|endoftext|>"),
    "end_of_turn": "<|im_end|>",
    "special": "<|im_start|> <|vision_start|> <|vision_end|> <|image_pad|> <|video_pad|>",
}
_THINK_AND_TOOLS = "<think> </think> <tool_call> </tool_call> <tool_response> </tool_response>"
_R1 = {
    "public_template": "deepseekv3",
    "named": {"bos_token": R1_BOS, "eos_token": R1_EOS, "pad_token": R1_EOS},
    "stops": (R1_EOS,),
    "end_of_turn": R1_EOS,
    "adds_bos": True,
    "own_template": R1_STYLE,
}
_R1_PLAIN = f"{R1_USER} {R1_ASSISTANT} <think> </think>"

FAMILIES = {
    "qwen2_5": Family(
        _QWEN2 | {"tie_word_embeddings": True},
        "qwen2_5",
        **_QWEN,
        plain="<tool_call> </tool_call>",
        own_template=CHATML,
    ),
    "qwen3": Family(
        _sizes("Qwen3ForCausalLM", "qwen3", 151936, 40960, 36, 4096, 12288, 32, 8, head_dim=128, rope_theta=1e6),
        "qwen3",
        **_QWEN,
        plain=_THINK_AND_TOOLS,
    ),
    "qwen3_5": Family(
        {
            "architectures": ["Qwen3_5ForConditionalGeneration"],
            "model_type": "qwen3_5",
            "text_config": {key: value for key, value in _QWEN3_5_TEXT.items() if key != "architectures"},
            "vision_config": {"depth": 27, "hidden_size": 1152, "num_heads": 16, "out_hidden_size": 4096},
        },
        "qwen3_5_think",
        **_QWEN,
        plain=_THINK_AND_TOOLS,
        files={
            "preprocessor_config.json": _QWEN_PATCHES | {"image_processor_type": "Qwen2VLImageProcessorFast"},
            "video_preprocessor_config.json": _QWEN_PATCHES | {"video_processor_type": "Qwen3VLVideoProcessor"},
        },
    ),
    "qwen2_5_vl": Family(
        {
            "architectures": ["Qwen2_5_VLForConditionalGeneration"],
            "model_type": "qwen2_5_vl",
            "text_config": _sizes("", "qwen2_5_vl_text", 152064, 128000, 28, 3584, 18944, 28, 4, architectures=None)
            | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}},
            "vision_config": {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "out_hidden_size": 3584},
        },
        "qwen2_5_vl",
        **_QWEN,
        own_template=CHATML_WITH_IMAGES,
        files={
            "preprocessor_config.json": {
                "image_processor_type": "Qwen2VLImageProcessor",
                "processor_class": "Qwen2_5_VLProcessor",
                "min_pixels": 3136,
                "max_pixels": 12845056,
            }
        },
    ),
    "r1_distill": Family(
        _QWEN2 | {"max_position_embeddings": 131072, "rope_theta": 1e4},
        **_R1,
        plain=f"{_R1_PLAIN} <tool_call> </tool_call>",
    ),
    "r1_distill_llama": Family(_LLAMA, **_R1, special="<|eot_id|>", plain=_R1_PLAIN),
    "llama": Family(
        _LLAMA,
        "llama3_1",
        named={"bos_token": "<|begin_of_text|>", "eos_token": "<|eot_id|>"},
        stops=("<|end_of_text|>", "<|eom_id|>", "<|eot_id|>"),
        end_of_turn="<|eot_id|>",
        special="<|start_header_id|> <|end_header_id|> <|python_tag|>",
        adds_bos=True,
    ),
    "gemma": Family(
        _sizes("Gemma3ForCausalLM", "gemma3_text", 262144, 32768, 26, 1152, 6912, 4, 1, head_dim=256)
        | {"sliding_window": 512, "sliding_window_pattern": 6},
        "gemma3",
        named={"bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<pad>"},
        stops=("<eos>", "<end_of_turn>"),
        end_of_turn="<end_of_turn>",
        special="<start_of_turn>",
        adds_bos=True,
    ),
    "glm": Family(
        _sizes("Glm4MoeForCausalLM", "glm4_moe", 151552, 131072, 46, 4096, 10944, 96, 8, head_dim=128)
        | {"n_routed_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1408, "attention_bias": True}
        | {"first_k_dense_replace": 1, "partial_rotary_factor": 0.5, "num_nextn_predict_layers": 1},
        "glm4moe",
        named={"eos_token": "<|endoftext|>", "pad_token": "<|endoftext|>"},
        stops=("<|endoftext|>", "<|user|>", "<|observation|>"),
        end_of_turn="<|user|>",
        special="[gMASK] <sop> <|system|> <|assistant|>",
        plain=_THINK_AND_TOOLS,
    ),
    "gpt_oss": Family(
        _sizes("GptOssForCausalLM", "gpt_oss", 201088, 131072, 24, 2880, 2880, 64, 8, head_dim=64)
        | {"num_local_experts": 32, "num_experts_per_tok": 4, "experts_per_token": 4, "sliding_window": 128}
        | {"quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}},
        "gptoss",
        named={"bos_token": "<|startoftext|>", "eos_token": "<|return|>", "pad_token": "<|endoftext|>"},
        stops=("<|return|>", "<|endoftext|>", "<|call|>"),
        end_of_turn="<|return|>",
        special="<|start|> <|end|> <|message|> <|channel|> <|constrain|>",
    ),
    "nemotron": Family(
        _sizes("NemotronHForCausalLM", "nemotron_h", 131072, 262144, 52, 2688, 1856, 32, 2, head_dim=128)
        | {"hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME", "mamba_num_heads": 64}
        | {"n_routed_experts": 128, "num_experts_per_tok": 6, "moe_intermediate_size": 1856}
        | {"moe_shared_expert_intermediate_size": 3712},
        "nemotron_3_nano",
        named={"bos_token": "<s>", "eos_token": "<|im_end|>", "unk_token": "<unk>"},
        stops=("</s>", "<|im_end|>"),
        end_of_turn="<|im_end|>",
        special="<|im_start|>",
        plain=_THINK_AND_TOOLS,
    ),
}


def template_of(name):
    """The family's public template. Where that is absent, ours in its style, or else the test skips."""
    family = FAMILIES[name]
    path = PUBLIC_DATA / "chat_templates" / f"{family.public_template}.jinja"
    if path.exists():
        return path.read_text(encoding="utf-8")
    return family.own_template or pytest.skip(f"{path.name} is not in {path.parent}")


def _tokenizer(family, fillers):
    ordinary = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *(f"w{number}" for number in range(fillers))]
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(ordinary)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special = dict.fromkeys([*family.named.values(), *family.stops, *family.special.split()])
    tokenizer.add_special_tokens([AddedToken(token, special=True, normalized=False) for token in special])
    tokenizer.add_tokens([AddedToken(token, special=False, normalized=False) for token in family.plain.split()])
    if family.adds_bos:
        bos = family.named["bos_token"]
        tokenizer.post_processor = processors.TemplateProcessing(
            single=[bos, "$A"], special_tokens=[(bos, tokenizer.token_to_id(bos))]
        )
    return tokenizer


def save_family(name: str, folder: Path, chat_template: str | None = None, fillers: int = 0) -> Path:
    """`fillers` further tokens, which no text encodes to, can give the tokenizer its real size."""
    family, template = FAMILIES[name], chat_template or template_of(name)
    tokenizer = _tokenizer(family, fillers)
    roles = ("bos_token", "eos_token", "pad_token")
    ids = {f"{role}_id": tokenizer.token_to_id(family.named.get(role, "")) for role in roles}
    config = family.config | ids
    if "vision_config" in config:
        config["text_config"] = config["text_config"] | ids
        media = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
        config |= {f"{role}_token_id": tokenizer.token_to_id(f"<|{token}|>") for role, token in media.items()}
    files = family.files | {
        "config.json": config,
        "generation_config.json": ids | {"eos_token_id": [tokenizer.token_to_id(token) for token in family.stops]},
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", "unk_token": None} | family.named,
    }
    folder.mkdir(parents=True, exist_ok=True)
    for file, content in files.items():
        (folder / file).write_text(json.dumps(content, indent=2))
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    return folder


def save_family_twin(name: str, folder: Path, chat_template: str | None = None, fillers: int = 0, **changes) -> Path:
    """The family's twin, with weights. `changes` replace keys of the text model's config."""
    from transformers import AutoConfig

    from verl_brorl.rehearsal.twin import save_twin

    source = save_family(name, folder.with_name(f"{folder.name}_source"), chat_template, fillers)
    config = AutoConfig.from_pretrained(source)
    config.get_text_config().update(changes)
    save_twin(config, str(source), folder)
    return folder
