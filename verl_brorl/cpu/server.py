"""A rollout server that behaves as verl's vLLM server does. tests/engines holds the two to the same tests."""

import asyncio
from typing import Any

import numpy as np
import peft
import torch
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.model import get_hf_auto_model_class
from verl.utils.torch_dtypes import PrecisionType
from verl.workers.rollout.replica import TokenOutput
from verl.workers.rollout.utils import get_max_position_embeddings, get_vision_placeholder_token_ids

from verl_brorl.cpu.decoding import BatchingEngine, Images, Request
from verl_brorl.cpu.platform import share_cores
from verl_brorl.rollout.servers.batching import ServesBatches
from verl_brorl.text.identity import content_digest

_NO_PENALTY = ("repetition_penalty", 1.0)
_LOWEST_TEMPERATURE = 0.01  # vLLM raises any other above 0 to this
_EXPERT_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def _pack_moe_experts(weights: dict[str, torch.Tensor], state_dict: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Stacks each MoE layer's expert weights into one tensor, as in `state_dict`. verl sends them apart, for vLLM."""
    for name in state_dict.keys() - weights.keys():
        layer, _, kind = name.rpartition(".")
        if layer.endswith(".experts") and (parts := _EXPERT_PARTS.get(kind)):
            experts = [
                [weights.pop(f"{layer}.{n}.{part}.weight") for part in parts] for n in range(len(state_dict[name]))
            ]
            weights[name] = torch.stack([torch.cat(expert) for expert in experts])
    return weights


def _ban_tokens(model: torch.nn.Module, token_ids: list[int]) -> None:
    """Adds a hook that sets these tokens' logits to minus infinity, so that they are never sampled."""

    def mask(module: torch.nn.Module, inputs: Any, output: Any) -> None:
        output.logits[..., token_ids] = -torch.inf

    model.register_forward_hook(mask)


class CpuServer(ServesBatches):
    def __init__(self, config: Any, model_config: Any, replica_rank: int) -> None:
        self.config, self.replica_rank = config, replica_rank
        model_config = omega_conf_to_dataclass(model_config)
        positions = get_max_position_embeddings(model_config.hf_config)
        self._context = config.max_model_len or positions
        if self._context > positions:
            raise ValueError(f"actor_rollout_ref.rollout.max_model_len is above the model's {positions}. Lower it.")
        # The actor's class, whose weights arrive by name: it includes the vision tower, if there is one.
        self.model = (
            get_hf_auto_model_class(model_config.hf_config)
            .from_pretrained(
                model_config.local_path,
                config=model_config.hf_config,
                dtype=PrecisionType.to_dtype(config.dtype),
                attn_implementation=None,  # sdpa where the architecture has it
                trust_remote_code=model_config.trust_remote_code,
            )
            .eval()
        )
        self._processor = model_config.processor
        if placeholders := get_vision_placeholder_token_ids(self._processor):
            _ban_tokens(self.model, placeholders)  # one without an image behind it would cost the rollout
        if "dummy" in config.load_format:
            self._discard_weights()
        share_cores(self.model, config.n_gpus_per_node)
        self.engine = BatchingEngine(self.model, config.max_num_seqs)
        self._takes_adapters = model_config.lora_rank > 0 and not model_config.lora.get("merge")
        configured = np.ravel(self.model.generation_config.eos_token_id).tolist()
        self._stop_ids = frozenset({model_config.tokenizer.eos_token_id, *configured} - {None})
        self._global_steps: int | None = None
        self._seeds = np.random.default_rng([config.seed, replica_rank])
        self._admitting = asyncio.Event()
        self._admitting.set()
        self._rejecting = False

    async def generate(
        self, prompt_ids: list[int], sampling_params: dict[str, Any], request_id: str, **media: Any
    ) -> TokenOutput:
        """Samples one response to the prompt. While generation is paused, it waits or returns as aborted."""
        if media.get("video_data") or media.get("audio_data") or (media.get("image_data") and not self._processor):
            raise ValueError("The CPU rollout server takes text only, or images if the model has a processor.")
        request = self._build_request(prompt_ids, dict(sampling_params))
        if images := media.get("image_data"):
            request.images = self._prepare_images(prompt_ids, images, media.get("mm_processor_kwargs") or {})
        while not (self._admitting.is_set() or self._rejecting):
            await self._admitting.wait()
        if self._admitting.is_set():
            await self.engine.generate(request_id, request)
        return TokenOutput(
            token_ids=request.tokens,
            log_probs=request.log_probs if sampling_params.get("logprobs") and request.tokens else None,
            stop_reason="completed" if request.complete else "aborted",
            extra_fields={"global_steps": self._global_steps},
        )

    def _prepare_images(self, prompt_ids: list[int], images: list[Any], options: dict[str, Any]) -> Images:
        """Returns the images' digest, with a function that computes the model's inputs for them."""

        def inputs() -> dict[str, torch.Tensor]:
            is_image = torch.tensor([prompt_ids]) == self._processor.image_token_id
            pixels = self._processor.image_processor(images, return_tensors="pt", **options)
            return {**pixels, "mm_token_type_ids": is_image.long()}

        return Images(" ".join(map(content_digest, images)), inputs)

    def _build_request(self, prompt_ids: list[int], params: dict[str, Any]) -> Request:
        """Returns the engine's request for these sampling parameters, and refuses those that it does not implement."""
        config, room = self.config, self._context - len(prompt_ids)
        if room < 1:
            raise ValueError(f"A prompt of {len(prompt_ids)} tokens fills the context of {self._context}.")
        default_limit = config.response_length - max(0, len(prompt_ids) - config.prompt_length)
        limit = params.pop("max_tokens", params.pop("max_new_tokens", default_limit))
        end_ids = frozenset() if params.pop("ignore_eos", config.ignore_eos) else self._stop_ids
        default_seed = config.seed + self.replica_rank if config.full_determinism else self._seeds.integers(2**63)
        temperature, top_p, top_k = params.pop("temperature", 1.0), params.pop("top_p", 1.0), params.pop("top_k", -1)
        if not (0 <= temperature <= 2 and 0 < top_p <= 1 and top_k >= -1):
            raise ValueError("As in vLLM, temperature must be in [0, 2], top_p in (0, 1], and top_k at least -1.")
        request = Request(
            prompt=tuple(prompt_ids),
            max_tokens=max(1, min(limit, room)),
            rng=np.random.default_rng(params.pop("seed", default_seed)),
            stop_ids=end_ids.union(params.pop("stop_token_ids", None) or ()),
            temperature=temperature and max(temperature, _LOWEST_TEMPERATURE),
            top_p=top_p,
            top_k=top_k,
        )
        if unknown := [name for name, value in params.items() if name != "logprobs" and (name, value) != _NO_PENALTY]:
            raise ValueError(f"The CPU rollout server does not implement the sampling parameters {unknown}.")
        return request

    async def load_weights(
        self, weights: dict[str, torch.Tensor], global_steps: int | None, adapter_config: dict[str, Any] | None = None
    ) -> None:
        """Loads new weights once running requests have ended. With `adapter_config`, they are a LoRA adapter's."""
        await self.engine.drain()
        if adapter_config is None:
            weights = {name.replace(".base_layer", ""): value for name, value in weights.items()}
            self.model.load_state_dict(_pack_moe_experts(weights, self.model.state_dict()))
        else:
            if not hasattr(self.model, "peft_config"):
                peft.inject_adapter_in_model(peft.LoraConfig(**adapter_config), self.model).eval()
            adapter = {name.removeprefix("base_model.model."): value for name, value in weights.items()}
            loaded: Any = peft.set_peft_model_state_dict(self.model, adapter)
            if unknown := loaded.unexpected_keys:
                raise ValueError(f"The CPU rollout server has no place for the adapter's weights {unknown}.")
        self._global_steps = global_steps
        # Seeded by the step, so that a resumed run does not replay the first step's random numbers.
        self._seeds = np.random.default_rng([self.config.seed, self.replica_rank, global_steps or 0])

    @torch.no_grad()
    def _discard_weights(self) -> None:
        """Zeroes the weights. It is called wherever vLLM has none, so that a missed transfer shows here too."""
        for parameter in self.model.parameters():
            parameter.zero_()

    async def sleep(self) -> None:
        """Pauses the engine and discards its weights, as vLLM does under `free_cache_engine`."""
        if self.config.free_cache_engine:
            await self.engine.pause()
            if not self._takes_adapters:
                self._discard_weights()

    async def wake_up(self, tags: list[str] | None = None) -> None:
        """Resumes the engine, unless `tags` asks only for the weights."""
        if tags is None or "kv_cache" in tags:
            self.engine.resume()

    async def abort_all_requests(self, reject_request: bool = False) -> None:
        """Ends all requests with the tokens that they have, and holds or rejects new ones until `resume_generation`."""
        self._admitting.clear()
        self._rejecting = reject_request
        await self.engine.pause()

    async def resume_generation(self) -> None:
        self.engine.resume()
        self._admitting.set()
