"""Samples from an OpenAI-compatible endpoint."""

import os
from collections.abc import Mapping
from typing import Any

import openai

from verl_brorl.data.chat_tokens import ChatTokens
from verl_brorl.data.prompts import Message
from verl_brorl.errors import UsageError
from verl_brorl.evaluation.samples import Sample, SampleFailed, Sampling
from verl_brorl.rewards.thinking import ends_thinking, opens_thinking

KEY_VARIABLE = "OPENAI_API_KEY"
_TIMEOUT_S = 3600  # a long response on a busy server


class ServerSampler:
    """The server applies its own chat template. With `chat` it gets our tokens instead, as vLLM's server allows."""

    def __init__(
        self,
        url: str,
        name: str,
        sampling: Sampling,
        retries: int,
        template_kwargs: Mapping[str, Any],
        chat: ChatTokens | None,
    ) -> None:
        self._key = os.getenv(KEY_VARIABLE, "").strip()
        self._client = openai.AsyncOpenAI(
            base_url=url, api_key=self._key or "none", max_retries=retries, timeout=_TIMEOUT_S
        )
        self._sampling, self._chat = sampling, chat
        # Fields that are vLLM's own go only when they are asked for, since other servers refuse them.
        extra: dict[str, Any] = {"top_k": sampling.top_k} if sampling.top_k > 0 else {}
        extra |= {"return_token_ids": True} if sampling.log_probs else {}
        extra |= {"chat_template_kwargs": dict(template_kwargs)} if template_kwargs and not chat else {}
        self._request = {"model": name, "extra_body": extra}
        self._request |= {name: getattr(sampling, name) for name in ("temperature", "top_p", "max_tokens")}

    async def sample(self, messages: list[Message], seed: int) -> Sample:
        try:
            return await (self._complete(self._chat, messages, seed) if self._chat else self._converse(messages, seed))
        except (openai.AuthenticationError, openai.PermissionDeniedError) as error:
            raise UsageError(f"the server refused the key ({error.status_code}). Set {KEY_VARIABLE}") from None
        except openai.NotFoundError as error:
            cause = self._without_key(error)
            raise UsageError(f"the server knows no such model or path. A URL usually ends in /v1. {cause}") from None
        except (openai.OpenAIError, AttributeError, TypeError, IndexError, ValueError) as error:  # or a malformed reply
            raise SampleFailed(self._without_key(error)) from None

    async def _converse(self, messages: list[Message], seed: int) -> Sample:
        wanted = {"logprobs": True} if self._sampling.log_probs else {}
        reply = await self._client.chat.completions.create(messages=messages, seed=seed, **self._request, **wanted)
        choice = reply.choices[0]
        text = choice.message.content or ""
        if thinking := getattr(choice.message, "reasoning_content", None) or getattr(choice.message, "reasoning", None):
            text = f"<think>\n{thinking.strip()}\n</think>\n\n{text.lstrip()}" if text else f"<think>\n{thinking}"
        log_probs = [token.logprob for token in choice.logprobs.content or ()] if choice.logprobs else None
        sample = self._sample(reply, text, log_probs)
        return sample._replace(still_thinking=bool(thinking and not choice.message.content))

    async def _complete(self, chat: ChatTokens, messages: list[Message], seed: int) -> Sample:
        wanted = {"logprobs": 0} if self._sampling.log_probs else {}
        prompt_ids = chat.prompt_ids(messages)
        reply = await self._client.completions.create(prompt=prompt_ids, seed=seed, **self._request, **wanted)
        choice = reply.choices[0]
        sample = self._sample(reply, choice.text, choice.logprobs and choice.logprobs.token_logprobs)
        # The server leaves special tokens out of its text, so only a plain closing tag can be missed.
        can_tell = "</think>" in chat.as_scored(chat.tokenizer.encode("</think>", add_special_tokens=False))
        is_open = can_tell and opens_thinking(chat.tokenizer.decode(prompt_ids))
        return sample._replace(still_thinking=is_open and not ends_thinking(choice.text))

    def _sample(self, reply: Any, text: str, log_probs: list[float] | None) -> Sample:
        choice = reply.choices[0]
        if choice.finish_reason in ("abort", "error"):
            raise SampleFailed(f"the server ended the response with {choice.finish_reason}")
        sample = Sample(text, choice.finish_reason or "stop", reply.usage and reply.usage.completion_tokens)
        if not self._sampling.log_probs:
            return sample
        if not log_probs:
            raise UsageError("the server sent no log-probabilities. Leave out --log-probs")
        return sample._replace(token_ids=getattr(choice, "token_ids", None), log_probs=log_probs)

    def _without_key(self, error: Exception) -> str:
        text = f"{type(error).__name__}: {error}"
        return (text.replace(self._key, "[key]") if self._key else text)[:300]

    async def close(self) -> None:
        await self._client.close()
