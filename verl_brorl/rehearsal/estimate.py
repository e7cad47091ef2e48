"""What the real command needs, by arithmetic that no GPU has checked. benchmarks/README.md gives each term."""

import math
import os
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from omegaconf import DictConfig, OmegaConf
from transformers import AutoConfig
from verl.utils.model import get_hf_auto_model_class, update_model_config

from verl_brorl.config.derived import filter_metric, has_own_reference, load_settings, sequence_parallel_size, uses_lora
from verl_brorl.config.prompt_sharing import saved_tokens
from verl_brorl.config.settings import Settings
from verl_brorl.errors import UsageError
from verl_brorl.methods.growth import retry_budget

GIB = 2**30
CARD = 79 * GIB  # what an 80 GB card offers
_ALLOWANCE = 6 * GIB  # a guess at CUDA contexts, communication buffers and fragmentation
_LEAST_ALLOWANCE = GIB
_SHORT_ROW = 256  # tokens of a prompt and its response, as on GSM8K
_STORED_TOKEN, _PROCESS, _PROCESS_WITH_GPU = 32, GIB // 2, 4 * GIB
_FUSED_CHUNK = 512  # the tokens whose logits verl's fused kernels hold at once


# The real model's config, and the sizes that follow from it. No weights are read.


def read_hf_config(model: DictConfig) -> Any:
    """Returns the transformers config of verl's `model` node, with its `override_config` applied."""
    source = expand_model_path(model.hf_config_path or model.path)
    overrides: Any = OmegaConf.to_container(model.override_config, resolve=True)
    try:
        config = AutoConfig.from_pretrained(source, trust_remote_code=model.trust_remote_code)
        update_model_config(config, overrides.get("model_config", overrides))
    except Exception as error:  # the hub and each architecture raise their own kinds
        raise UsageError(f"The config of {source} cannot be read: {' '.join(str(error).split())[:400]}") from error
    return config


def expand_model_path(name: str) -> str:
    """Returns a model's Hub name, or its local path with `~` expanded. Refuses a URL."""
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
    ties_embeddings: bool = False

    @classmethod
    def from_hf_config(cls, config: Any, trust_remote_code: bool = False) -> "ModelSizes":
        """Reads the sizes from a transformers config, by building the model without weights."""
        with torch.device("meta"):
            model = get_hf_auto_model_class(config).from_config(
                config, attn_implementation="eager", trust_remote_code=trust_remote_code
            )
        text = config.get_text_config()

        def first_int(*names: str) -> int:
            """Returns the first of these attributes of the text config that is an integer, or 0."""
            return next((value for name in names if type(value := getattr(text, name, None)) is int), 0)

        hidden, layers, heads = map(first_int, ("hidden_size", "num_hidden_layers", "num_attention_heads"))
        width = first_int("moe_intermediate_size", "intermediate_size") or 4 * hidden
        kinds = getattr(text, "layer_types", None) or getattr(text, "layers_block_type", None) or ["attention"] * layers
        keys = (first_int("num_key_value_heads") or heads) * (first_int("head_dim") or hidden // max(heads, 1))
        return cls(
            parameters=model.num_parameters(),
            in_experts=sum(weight.numel() for name, weight in model.named_parameters() if ".experts." in name),
            layers=layers,
            hidden=hidden,
            feed_forward=width * (first_int("num_experts_per_tok") or 1),
            vocabulary=first_int("vocab_size"),
            cache_width=sum("attention" in kind and "linear" not in kind for kind in kinds)
            * (first_int("kv_lora_rank") + first_int("qk_rope_head_dim") or 2 * keys),
            ties_embeddings=bool(getattr(config, "tie_word_embeddings", False)),
        )

    @property
    def parameters_per_layer(self) -> float:
        in_embeddings = (1 if self.ties_embeddings else 2) * self.vocabulary * self.hidden
        return max(0, self.parameters - in_embeddings) / max(1, self.layers)


class Range(NamedTuple):
    """Bytes on the fullest GPU: the least that the command can need, and the most."""

    low: float
    high: float


@dataclass(frozen=True)
class _ModelMemory:
    """A trained model's weights, gradients and optimiser, in bytes."""

    in_training: float  # on one GPU
    least: float  # the part of that which an optimiser step cannot do without
    in_generation: float  # on one GPU
    offloaded: float  # from one GPU
    on_disk: float


@dataclass(frozen=True)
class Estimate:
    """Sizes are in bytes, for the fullest GPU or node."""

    training: Range
    tokens: int  # in a full micro-batch. This and the next three are of the high end
    state: float
    activations: float
    logits: float
    generation: Range
    cached_rollouts: float  # of the greatest length, that a rollout server's cache holds at once
    host: float
    stored_tokens: float  # the part of `host` that follows from the step's size
    checkpoint: float
    rollouts: int  # of a step, before any growth or filter
    usual_rollouts: int
    most_rollouts: int
    spared_by_sharing: float  # the share of the update's tokens, if responses have their greatest length


def estimate(
    config: DictConfig,
    model: ModelSizes,
    critic: ModelSizes | None = None,
    *,
    media_bytes: float = 0,
    prompt_tokens: int = 1,
) -> Estimate:
    """Estimates the GPU memory, host memory, disk space and rollouts that a run of this config needs.

    `media_bytes` is the mean size of a row's images, and `prompt_tokens` the mean length of its prompt.
    """
    node, trainer, settings = config.actor_rollout_ref, config.trainer, load_settings(config)
    actor, rollout, gpus = node.actor, node.rollout, trainer.nnodes * trainer.n_gpus_per_node
    is_megatron = actor.strategy == "megatron"
    row_tokens = config.data.max_prompt_length + config.data.max_response_length
    states = [_trained_model_memory(actor, model, gpus, frozen=uses_lora(config))]
    if critic:
        states.append(_trained_model_memory(config.critic, critic, gpus, frozen=False))
    if has_own_reference(config):
        states.append(_reference_model_memory(config, model, gpus))
    tokens = _max_micro_batch_tokens(config, row_tokens)
    min_tokens = _min_micro_batch_tokens(config, gpus, min(row_tokens, _SHORT_ROW))

    rollouts, usual, most = _rollouts_per_step(config, settings)
    stored = usual * (_STORED_TOKEN * row_tokens + media_bytes) * (1 if settings.mode == "sync" else 2) / trainer.nnodes
    helpers = rollout.agent.num_workers + max(rollout.agent.num_workers, config.reward.num_workers)
    helpers += config.transfer_queue.backend.SimpleStorage.num_data_storage_units
    per_gpu = 2 * _PROCESS_WITH_GPU + sum(state.offloaded for state in states)
    # FSDP's first rank reads the whole model, and with tied embeddings every rank does.
    readers = 0 if is_megatron else trainer.n_gpus_per_node if model.ties_embeddings else 1
    loading = readers * _bytes_per_weight(_engine_config(actor)) * model.parameters

    share = rollout.gpu_memory_utilization * CARD
    server_gpus = rollout.tensor_model_parallel_size * rollout.pipeline_model_parallel_size
    cache = (share * server_gpus - 2 * model.parameters) / max(1, 2 * model.cache_width * row_tokens)
    shares_gpus = settings.mode != "separate_async" or node.hybrid_engine
    # Its weights alone, or all that it may take.
    weights = (0.5 if rollout.quantization else 2) * model.parameters / server_gpus
    server = Range(weights, max(share, weights))
    colocated = states if shares_gpus else []
    beside_server = sum(state.in_generation for state in colocated)
    least_beside = sum(min(state.least, state.in_generation) for state in colocated)
    asleep = server if shares_gpus and not rollout.free_cache_engine else Range(0, 0)
    state = sum(each.in_training for each in states) + asleep.high
    activations, logits = _activation_bytes(config, model, tokens), _logits_bytes(config, model, tokens).high
    return Estimate(
        training=Range(
            _min_training_bytes(config, model, states, min_tokens) + asleep.low + _LEAST_ALLOWANCE,
            state + activations + logits + _ALLOWANCE,
        ),
        tokens=tokens,
        state=state,
        activations=activations,
        logits=logits,
        # Gradients, which are at most a third of the state, may be freed between steps.
        generation=Range(
            server.low + least_beside * 2 / 3 + _LEAST_ALLOWANCE, server.high + beside_server + _ALLOWANCE
        ),
        cached_rollouts=cache,
        host=stored + per_gpu * trainer.n_gpus_per_node + loading + _PROCESS * (2 + helpers / trainer.nnodes),
        stored_tokens=stored,
        checkpoint=sum(state.on_disk for state in states),
        rollouts=rollouts,
        usual_rollouts=usual,
        most_rollouts=most,
        spared_by_sharing=_prompt_sharing_saving(config, prompt_tokens, gpus),
    )


def _rollouts_per_step(config: DictConfig, settings: Settings) -> tuple[int, int, int]:
    """Returns a step's rollouts: without retries, with the whole budget of retries, and at the very most."""
    prompts, n = config.data.train_batch_size, config.actor_rollout_ref.rollout.n
    rollouts = most = prompts * n
    retries = min(retry_budget(settings.grow, prompts, n), prompts * (settings.grow.max_n or 0))
    if settings.expert.use == "prefix":  # any group may fail, and those rollouts are outside growth's budget
        most += rollouts
    if filter_metric(config):
        most *= settings.rollout.max_prompts_factor
    return rollouts, rollouts + retries, most + retries


def _prompt_sharing_saving(config: DictConfig, prompt: int, gpus: int) -> float:
    """Returns the fraction of the update's tokens that `brorl.share_prompts` saves, at the longest responses."""
    node, response, train_rows = config.actor_rollout_ref, config.data.max_response_length, config.brorl.grow.train_rows
    rows = math.ceil(min(node.rollout.n * config.brorl.train_fraction, 2 * train_rows if train_rows else math.inf))
    saved = saved_tokens(config, prompt, [response] * rows, math.ceil(gpus / node.actor.ppo_mini_batch_size))
    return saved / (rows * (prompt + response))


def _min_training_bytes(config: DictConfig, model: ModelSizes, states: list[_ModelMemory], tokens: int) -> float:
    """Returns a lower bound on one GPU's peak memory in training.

    It is the larger of a model's optimiser step, and the actor's forward pass, which has no gradients yet.
    """
    sharded = [state.least for state in states]
    of_pass = _logits_bytes(config, model, tokens).low
    if not config.actor_rollout_ref.model.enable_activation_offload:
        of_pass += 2 * tokens * model.layers * model.hidden / math.prod(_tensor_and_pipeline_sizes(config))
    return max(*sharded, sharded[0] * 2 / 3 + of_pass)


def _tensor_and_pipeline_sizes(config: DictConfig) -> tuple[int, int]:
    """Returns the actor's tensor-parallel and pipeline-parallel sizes."""
    engine = _engine_config(config.actor_rollout_ref.actor)
    return engine.get("tensor_model_parallel_size") or 1, engine.get("pipeline_model_parallel_size") or 1


def _trained_model_memory(role: DictConfig, model: ModelSizes, gpus: int, frozen: bool) -> _ModelMemory:
    """Estimates the bytes that a model's weights, gradients and optimiser take on a GPU, the host and the disk.

    `role` is the actor's or the critic's node. The adapter of a `frozen` model is too small to count.
    """
    engine, size, saved = _engine_config(role), model.parameters, role.checkpoint.save_contents
    if role.strategy == "megatron":
        weight, gradient, moments, gathered = 2, 4, 12, 0.0
        held, of_optimizer = _parameters_per_megatron_rank(engine, model), size / gpus
        of_optimizer = of_optimizer if engine.use_distributed_optimizer else held
        held = size / gpus if engine.get("use_megatron_fsdp") else held
        overrides = role.optim.get("override_optimizer_config") or {}
        on_cpu = float(overrides.get("optimizer_offload_fraction", 0)) if overrides.get("optimizer_cpu_offload") else 0
    else:
        weight = gradient = _bytes_per_weight(engine)
        # In bfloat16: the embedding and the head with their gradients, and two layers with the gradient of one.
        moments, on_cpu = 2 * weight, 0.0
        embeddings = (4 if model.ties_embeddings else 8) * model.vocabulary * model.hidden
        gathered = embeddings + 6 * model.parameters_per_layer
        held = of_optimizer = size / (engine.fsdp_size if 0 < engine.get("fsdp_size", 0) < gpus else gpus)
    gradient, moments = (0, 0) if frozen else (gradient, moments)
    parts = {"param_offload": (weight + gradient) * held, "optimizer_offload": moments * of_optimizer * (1 - on_cpu)}
    on_host = role.strategy not in ("fsdp", "megatron") and (
        engine.get("offload_policy") or engine.get("enable_fsdp_offload")
    )
    offloaded = sum(part for key, part in parts.items() if on_host or engine.get(key))
    copies = len({"model", "hf_model"} & set(saved))
    return _ModelMemory(
        in_training=gathered + (0 if on_host else sum(parts.values())),
        least=0 if on_host else sum(parts.values()) if _uses_plain_adam(role) else 2 * held,
        in_generation=sum(parts.values()) - offloaded,
        offloaded=offloaded + moments * of_optimizer * on_cpu,
        on_disk=size * (weight * copies + (moments if "optimizer" in saved else 0)),
    )


def _uses_plain_adam(role: DictConfig) -> bool:
    """Returns whether the optimiser is plain Adam or AdamW. Another may keep less, such as moments of 8 bits."""
    overrides = role.optim.get("override_optimizer_config") or {}
    is_adam = str(role.optim.get("optimizer", "adam")).lower() in ("adam", "adamw")
    return is_adam and not overrides.get("use_precision_aware_optimizer")


def _reference_model_memory(config: DictConfig, model: ModelSizes, gpus: int) -> _ModelMemory:
    """Estimates the bytes that the reference model takes on a GPU, the host and the disk.

    FSDP always keeps it in host memory. A checkpoint holds it once it has been reset.
    """
    role = config.actor_rollout_ref.ref
    engine, is_saved = _engine_config(role), bool(config.brorl.reference_reset_every)
    if role.strategy != "megatron":
        whole = _bytes_per_weight(engine) * model.parameters
        return _ModelMemory(0, 0, 0, whole / gpus, whole if is_saved else 0)
    held = 2 * _parameters_per_megatron_rank(engine, model)
    on_gpu = 0 if engine.param_offload else held
    return _ModelMemory(on_gpu, on_gpu, on_gpu, held - on_gpu, 2 * model.parameters if is_saved else 0)


def _engine_config(role: DictConfig) -> Any:
    """Returns the config node of a role's training engine. Other engines than Megatron shard as FSDP does."""
    return next(role[key] for key in (role.strategy, "fsdp_config", "fsdp") if key in role)


def _bytes_per_weight(engine: Any) -> int:
    return 4 if engine.get("model_dtype", "fp32") in ("fp32", "float32") else 2


def _parameters_per_megatron_rank(engine: Any, model: ModelSizes) -> float:
    tensor = engine.tensor_model_parallel_size
    of_experts = engine.expert_model_parallel_size * (engine.expert_tensor_parallel_size or tensor)
    of_stages = (model.parameters - model.in_experts) / tensor + model.in_experts / of_experts
    return of_stages / engine.pipeline_model_parallel_size


def _min_micro_batch_tokens(config: DictConfig, gpus: int, row_tokens: int) -> int:
    """Returns the tokens of the actor's micro-batch on one GPU if all rows are short. Packing fills at least half."""
    actor = config.actor_rollout_ref.actor
    if config.brorl.share_prompts:  # its rows may be almost all prompt
        return row_tokens
    if not actor.use_dynamic_bsz:
        return (actor.ppo_micro_batch_size_per_gpu or 1) * row_tokens // sequence_parallel_size(actor)
    n, train_rows = config.actor_rollout_ref.rollout.n, config.brorl.grow.train_rows
    rows = actor.ppo_mini_batch_size * min(n * config.brorl.train_fraction, train_rows or n)
    return int(min(actor.ppo_max_token_len_per_gpu / 2, rows * row_tokens / gpus))


def _max_micro_batch_tokens(config: DictConfig, row_tokens: int) -> int:
    """Returns the most tokens that one GPU holds in a micro-batch of the update or of a log-probability pass.

    A cap on tokens is for one GPU, and a count of rows for all the GPUs that share them.
    """
    node, sharing = config.actor_rollout_ref, sequence_parallel_size(config.actor_rollout_ref.actor)
    passes = [(node.actor, "ppo", node.actor.use_dynamic_bsz)]
    for role in [node.rollout, node.ref] if has_own_reference(config) else [node.rollout]:
        passes.append((role, "log_prob", role.log_prob_use_dynamic_bsz))
    return max(
        role[f"{name}_max_token_len_per_gpu"]
        if is_dynamic
        else (role[f"{name}_micro_batch_size_per_gpu"] or 1) * row_tokens // sharing
        for role, name, is_dynamic in passes
    )


def _activation_bytes(config: DictConfig, model: ModelSizes, tokens: int) -> float:
    """Estimates the bytes of activations on one GPU for a micro-batch of that many tokens.

    They are each layer's input, and the layers that are alive: under recomputation, one with its gradients.
    """
    node = config.actor_rollout_ref
    if node.actor.strategy == "megatron":
        recompute = node.actor.megatron.override_transformer_config
        is_full = (recompute.get("recompute_granularity"), recompute.get("recompute_method")) == ("full", "uniform")
        alive = 2 * (recompute.get("recompute_num_layers") or 1) if is_full else model.layers
    else:
        alive = 2 if node.model.enable_gradient_checkpointing else model.layers
    of_token = model.layers * model.hidden + alive * (8 * model.hidden + 3 * model.feed_forward)
    return 2 * tokens * of_token / _tensor_and_pipeline_sizes(config)[0]


def _logits_bytes(config: DictConfig, model: ModelSizes, tokens: int) -> Range:
    """Estimates the least and the most bytes that a micro-batch's logits and entropy take on one GPU.

    The pass for the old log-probabilities always computes entropy. A bonus keeps its terms for the backward pass.
    """
    node, actor = config.actor_rollout_ref, config.actor_rollout_ref.actor
    engine, has_bonus = _engine_config(actor), actor.entropy_coeff or actor.calculate_entropy
    if actor.strategy == "megatron":
        most = 16
    elif node.model.use_remove_padding and (
        engine.get("use_torch_compile") or engine.get("entropy_from_logits_with_chunking")
    ):
        most = 13 if has_bonus else 8
    else:
        most = 26 if has_bonus else 14
    held = _FUSED_CHUNK if node.model.use_fused_kernels else tokens
    logits = held * model.vocabulary / _tensor_and_pipeline_sizes(config)[0]
    return Range(4 * logits, most * logits)
