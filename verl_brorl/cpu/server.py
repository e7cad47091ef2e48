"""A rollout server with the interface of verl's vLLM server. Requests that arrive together are decoded together."""

import asyncio
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.torch_dtypes import PrecisionType
from verl.workers.rollout.replica import TokenOutput

from verl_brorl.cpu.decoding import Request, decode
from verl_brorl.cpu.platform import share_cores

# A batch starts once no request has arrived for this long.
_QUIET_SECONDS = 0.03


class CpuServer:
    def __init__(self, config: Any, model_config: Any, replica_rank: int) -> None:
        self.config, self.replica_rank = config, replica_rank
        model_config = omega_conf_to_dataclass(model_config)
        self.model = AutoModelForCausalLM.from_pretrained(
            model_config.local_path,
            config=model_config.hf_config,
            dtype=PrecisionType.to_dtype(config.dtype),
            attn_implementation="sdpa",
            trust_remote_code=model_config.trust_remote_code,
        ).eval()
        share_cores(self.model, config.n_gpus_per_node)
        configured = np.ravel(self.model.generation_config.eos_token_id).tolist()
        self._stop_ids = frozenset({model_config.tokenizer.eos_token_id, *configured} - {None})
        self._context = config.max_model_len or config.prompt_length + config.response_length
        self._global_steps: int | None = None
        self._seeds = np.random.default_rng([config.seed, replica_rank])
        self._ids: dict[str, Request] = {}
        self._answers: dict[Request, asyncio.Future[None]] = {}
        self._waiting: list[Request] = []
        self._batches: asyncio.Task[None] | None = None
        self._admitting = asyncio.Event()
        self._admitting.set()
        self._rejecting = False

    async def generate(
        self, prompt_ids: list[int], sampling_params: dict[str, Any], request_id: str, **media: Any
    ) -> TokenOutput:
        if any(media.values()):
            raise ValueError("The CPU rollout server takes text only.")
        request = self._request(prompt_ids, dict(sampling_params))
        if not self._admitting.is_set() and self._rejecting:
            request.aborted = True
        else:
            while not self._admitting.is_set():
                await self._admitting.wait()
            await self._decode(request_id, request)
        return TokenOutput(
            token_ids=request.tokens,
            log_probs=request.log_probs if sampling_params.get("logprobs") else None,
            stop_reason="completed" if request.complete else "aborted",
            extra_fields={"global_steps": self._global_steps},
        )

    def _request(self, prompt_ids: list[int], params: dict[str, Any]) -> Request:
        room = self._context - len(prompt_ids)
        if room < 1:
            raise ValueError(f"A prompt of {len(prompt_ids)} tokens fills the context of {self._context}.")
        limit = params.pop("max_tokens", params.pop("max_new_tokens", self.config.response_length))
        end_ids = frozenset() if params.pop("ignore_eos", self.config.ignore_eos) else self._stop_ids
        request = Request(
            prompt=tuple(prompt_ids),
            max_tokens=max(1, min(limit, room)),
            rng=np.random.default_rng(params.pop("seed", self._seeds.integers(2**63))),
            stop_ids=end_ids.union(params.pop("stop_token_ids", None) or ()),
            temperature=params.pop("temperature", 1.0),
            top_p=params.pop("top_p", 1.0),
            top_k=params.pop("top_k", -1),
        )
        if unknown := [name for name, value in params.items() if name != "logprobs" and (name, value) != _NO_PENALTY]:
            raise ValueError(f"The CPU rollout server does not implement the sampling parameters {unknown}.")
        return request

    async def _decode(self, request_id: str, request: Request) -> None:
        self._ids[request_id] = request
        answer = self._answers[request] = asyncio.get_running_loop().create_future()
        self._waiting.append(request)
        if self._batches is None or self._batches.done():
            self._batches = asyncio.create_task(self._run_batches())
        try:
            await answer
        finally:
            self._ids.pop(request_id, None)

    async def _run_batches(self) -> None:
        size = self.config.max_num_seqs
        while self._waiting:
            seen = 0
            while seen < len(self._waiting) < size:
                seen = len(self._waiting)
                await asyncio.sleep(_QUIET_SECONDS)
            batch, self._waiting = self._waiting[:size], self._waiting[size:]
            self._answer([request for request in batch if request.aborted])
            batch = [request for request in batch if not request.aborted]
            try:
                if batch:
                    await asyncio.to_thread(self._decode_batch, batch, asyncio.get_running_loop())
            except Exception as error:
                for request in batch:
                    if request in self._answers:
                        self._answers.pop(request).set_exception(error)

    def _decode_batch(self, batch: list[Request], loop: asyncio.AbstractEventLoop) -> None:
        for ended in decode(self.model, batch):
            loop.call_soon_threadsafe(self._answer, ended)

    def _answer(self, requests: list[Request]) -> None:
        for request in requests:
            self._answers.pop(request).set_result(None)

    async def drain(self) -> None:
        if self._batches is not None:
            await self._batches

    async def load_weights(self, weights: dict[str, torch.Tensor], global_steps: int | None) -> None:
        await self.drain()
        self.model.load_state_dict(weights)
        self._global_steps = global_steps
        # Seeded by the step, so that a resumed run does not replay the first step's random numbers.
        self._seeds = np.random.default_rng([self.config.seed, self.replica_rank, global_steps or 0])

    async def abort_request(self, request_id: str, reset_prefix_cache: bool = True) -> None:
        if request_id in self._ids:
            self._ids[request_id].aborted = True

    async def abort_all_requests(self, reject_request: bool = False) -> None:
        """Ends all requests with the tokens that they have, and holds or rejects new ones until `resume_generation`."""
        self._admitting.clear()
        self._rejecting = reject_request
        for request in self._answers:
            request.aborted = True
        await self.drain()

    async def resume_generation(self) -> None:
        self._admitting.set()


_NO_PENALTY = ("repetition_penalty", 1.0)
