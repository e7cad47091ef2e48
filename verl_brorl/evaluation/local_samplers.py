"""Samplers that load the model: vLLM, and our decoder for a CPU. Prompts and responses are tokenised as in training."""

import os
import uuid
from typing import Any

import numpy as np

from verl_brorl.errors import UsageError
from verl_brorl.evaluation.models import load_model, require_whole
from verl_brorl.evaluation.samples import Sample, SampleFailed, Sampling
from verl_brorl.rewards.thinking import is_still_thinking
from verl_brorl.text.chat_tokens import ChatTokens, ModelOptions
from verl_brorl.text.prompts import Message


class LocalSampler:
    def __init__(self, chat: ChatTokens, sampling: Sampling, context: int) -> None:
        self._chat, self._sampling, self._context = chat, sampling, context

    async def sample(self, messages: list[Message], seed: int) -> Sample:
        """Applies the chat template, generates one response within the context, and returns it decoded."""
        prompt_ids = self._chat.prompt_ids(messages)
        if (room := self._context - len(prompt_ids)) < 1:
            raise SampleFailed(f"the prompt fills the model's context of {self._context:,} tokens")
        ids, log_probs = await self._generate(prompt_ids, min(room, self._sampling.max_tokens), seed)
        return Sample(
            response=self._chat.decode_for_reward(ids),
            finish_reason="stop" if ids[-1] in self._chat.stop_ids else "length",
            tokens=len(ids),
            token_ids=ids if self._sampling.log_probs else None,
            log_probs=log_probs if self._sampling.log_probs else None,
            still_thinking=is_still_thinking(self._chat.tokenizer, prompt_ids, ids),
        )

    async def _generate(self, prompt_ids: list[int], max_tokens: int, seed: int) -> tuple[list[int], list[float]]:
        """Generates one response, and returns its tokens and their log-probabilities."""
        raise NotImplementedError


class CpuSampler(LocalSampler):
    def __init__(self, model: ModelOptions, dtype: str | None, batch: int, *common: Any) -> None:
        from verl_brorl.cpu.decoding import BatchingEngine

        super().__init__(*common)
        self._engine = BatchingEngine(load_model(model.name, dtype or "float32", model.trust_remote_code), batch)

    async def _generate(self, prompt_ids: list[int], max_tokens: int, seed: int) -> tuple[list[int], list[float]]:
        """Generates one response, and returns its tokens and their log-probabilities."""
        from verl_brorl.cpu.decoding import Request

        how, rng = self._sampling, np.random.default_rng(seed)
        request = Request(
            tuple(prompt_ids), max_tokens, rng, self._chat.stop_ids, how.temperature, how.top_p, how.top_k
        )
        await self._engine.generate(str(seed), request)
        return request.tokens, request.log_probs

    async def close(self) -> None:
        await self._engine.pause()


class VllmSampler(LocalSampler):
    def __init__(self, model: ModelOptions, dtype: str | None, engine_kwargs: dict[str, Any], *common: Any) -> None:
        super().__init__(*common)
        os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
        # Importing verl asks CUDA for its devices. vLLM does not notice that, and a fork could then use no GPU.
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
        try:
            from vllm import AsyncEngineArgs
            from vllm.usage.usage_lib import UsageContext
            from vllm.v1.engine.async_llm import AsyncLLM
        except ImportError as error:
            raise UsageError(
                "vLLM is not installed. Install the extra `vllm`, or use --server or --engine cpu"
            ) from error
        require_whole(model.name, model.trust_remote_code)
        arguments = {"model": model.name, "dtype": dtype or "auto", "trust_remote_code": model.trust_remote_code}
        # As in verl, log-probabilities are those of the distribution that was sampled.
        arguments |= {"max_model_len": self._context, "logprobs_mode": "processed_logprobs", "disable_log_stats": True}
        try:
            engine_args = AsyncEngineArgs(**arguments | engine_kwargs)
        except TypeError as error:
            raise UsageError(f"--engine-kwargs: {error}") from error
        try:
            # Without a context, vLLM does not fit its batch to the GPU.
            self._engine = AsyncLLM.from_engine_args(engine_args, usage_context=UsageContext.LLM_CLASS)
        except RuntimeError as error:  # its engine is a process of its own
            raise UsageError(f"vLLM could not load {model.name}. Its log above gives the cause") from error
        self._context = self._engine.model_config.max_model_len

    async def _generate(self, prompt_ids: list[int], max_tokens: int, seed: int) -> tuple[list[int], list[float]]:
        """Generates one response, and returns its tokens and their log-probabilities."""
        from vllm import SamplingParams
        from vllm.sampling_params import RequestOutputKind

        how = self._sampling
        params = SamplingParams(
            **{"temperature": how.temperature, "top_p": how.top_p, "top_k": how.top_k, "max_tokens": max_tokens},
            seed=seed,
            stop_token_ids=list(self._chat.stop_ids),
            logprobs=0 if how.log_probs else None,
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )
        async for result in self._engine.generate({"prompt_token_ids": prompt_ids}, params, uuid.uuid4().hex):
            output = result.outputs[0]
        ids = list(output.token_ids)
        return ids, [choices[token].logprob for token, choices in zip(ids, output.logprobs or (), strict=False)]

    async def close(self) -> None:
        self._engine.shutdown()
