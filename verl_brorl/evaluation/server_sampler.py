"""Samples from an OpenAI-compatible endpoint."""

import asyncio
import json
import os
import random
import re
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import openai
from pydantic import ValidationError

from verl_brorl.errors import UsageError
from verl_brorl.evaluation import models
from verl_brorl.evaluation.journal import short_digest
from verl_brorl.evaluation.samples import ENDINGS, Sample, SampleFailed, Sampling
from verl_brorl.rewards.thinking import ends_thinking, opens_thinking
from verl_brorl.text.chat_tokens import ChatTokens
from verl_brorl.text.prompts import Message
from verl_brorl.text.terminal import printable

KEY_VARIABLE = "OPENAI_API_KEY"
_TIMEOUT_S = 3600  # a long response on a busy server
_FIRST_WAIT_S, _LONGEST_WAIT_S, _PATIENCE_S = 0.5, 60.0, 3600.0
# Left out, these would take the values in the model's generation_config.json, which training does not use.
_NEUTRAL_EXTRAS = {"top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}
_NEUTRAL = _NEUTRAL_EXTRAS | {"temperature": 1.0, "top_p": 1.0}
_BLIND_TRIES = 2  # without the extras, for a server that refuses them and does not say so
_OVERFLOW = re.compile(r"(?i)context[ _](?:length|window|size)|max_model_len")
_CONTEXT = re.compile(
    r"(?i)(?:context (?:length|window|size)(?: is| of)?|max_model_len=(?:max_total_tokens=)?)\W*(\d+)"
)
_REFUSED = (openai.BadRequestError, openai.UnprocessableEntityError)
_UNSUPPORTED = re.compile(r"(?i)unsupported|not support")

Fields = dict[str, Any]


def _client_options(url: str) -> dict[str, Any]:
    """Returns the OpenAI client's arguments: the URL, the key from the environment, and no retries of its own."""
    return {"base_url": url, "api_key": os.getenv(KEY_VARIABLE, "").strip() or "none", "max_retries": 0}


def describe_server(url: str, name: str) -> tuple[Fields, bool]:
    """Returns what the server tells of the model behind `name`, and whether it has answered.

    An address may hold a key, so only its digest is returned.
    """
    place = urlsplit(url)
    facts: Fields = {"address": short_digest(f"{place.netloc.rpartition('@')[2]}{place.path.rstrip('/')}")}
    with openai.OpenAI(**_client_options(url), timeout=30) as client:
        try:
            card = next(card for card in client.get("models", cast_to=object)["data"] if card["id"] == name)
            if card.get("owned_by") == "sglang" and card.get("root") == name:  # its card repeats the name
                info = client.get(f"{url.rstrip('/').removesuffix('/v1')}/model_info", cast_to=object)
                card |= {"root": info["model_path"], "weight_version": info.get("weight_version")}
        except openai.APIConnectionError:
            return facts, False
        except (openai.APIStatusError, StopIteration, LookupError, TypeError, ValueError) as error:
            return facts, getattr(error, "status_code", None) not in (502, 503, 504)
    if isinstance(root := card.get("root"), str):
        facts |= {"root": root} if root != name else {}
        with suppress(UsageError, OSError):  # on this machine, new weights under the old path show too
            facts |= {"weights": models.weights_fingerprint(Path(root))} if os.path.isabs(root) else {}
    facts |= {key: card[key] for key in ("owned_by", "parent", "meta", "weight_version") if card.get(key)}
    return facts | {key: card[key] for key in ["max_model_len"] if isinstance(card.get(key), int)}, True


class _Garbled(Exception):
    """A reply without an answer, which another attempt may bring."""


class ServerSampler:
    """The server applies its own chat template. With `chat` it gets our tokens instead, as vLLM's server allows."""

    def __init__(
        self,
        url: str,
        name: str,
        facts: Fields,
        sampling: Sampling,
        retries: int,
        template_kwargs: Mapping[str, Any],
        chat: ChatTokens | None,
    ) -> None:
        self._client = openai.AsyncOpenAI(**_client_options(url), timeout=_TIMEOUT_S)
        self._facts, self._sampling, self._retries, self._chat = facts, sampling, retries, chat
        self._fields: Fields = {"model": name, "seed": 0, **_NEUTRAL_EXTRAS}
        self._fields |= {name: getattr(sampling, name) for name in ("temperature", "top_p", "top_k", "max_tokens")}
        self._fields |= {"return_token_ids": True, "logprobs": 0 if chat else True} if sampling.log_probs else {}
        self._fields |= {"chat_template_kwargs": dict(template_kwargs)} if template_kwargs and not chat else {}
        self._blind_tries, self._last_reply = _BLIND_TRIES, time.monotonic()
        self._negotiating = asyncio.Lock()
        self._notes: set[str] = set()

    async def sample(self, messages: list[Message], seed: int) -> Sample:
        """Requests one response, and retries after server errors and garbled replies."""
        prompt = {"prompt": self._chat.prompt_ids(messages)} if self._chat else {"messages": messages}
        for attempt in range(self._retries + 1):
            try:
                return self._parse_reply(await self._request(prompt, seed), prompt)
            except openai.AuthenticationError:
                raise UsageError(f"the server refused the key (401). Set {KEY_VARIABLE}") from None
            except openai.NotFoundError as error:
                cause = self._describe_error(error)
                raise UsageError(
                    f"the server knows no such model or path. A URL usually ends in /v1. {cause}"
                ) from None
            except (openai.OpenAIError, _Garbled) as error:
                status = getattr(error, "status_code", 500)
                if attempt == self._retries or (status < 500 and status not in (408, 409)):
                    raise SampleFailed(self._describe_error(error)) from None
                await asyncio.sleep(_retry_delay(error, attempt))
        raise AssertionError

    async def _request(self, prompt: Fields, seed: int) -> Any:
        """Sends one request and returns the reply. If the server refuses it, the request's fields are renegotiated."""
        fields = self._fields
        try:
            return await self._post_within_context(fields, prompt, seed)
        except _REFUSED as refusal:
            async with self._negotiating:  # one request finds out what the server takes, for all
                if self._fields is fields:
                    return await self._negotiate(refusal, prompt, seed)
        return await self._request(prompt, seed)

    async def _negotiate(self, refusal: Exception, prompt: Fields, seed: int) -> Any:
        """Drops or renames refused fields until the server accepts the request, and returns its reply.

        A change is kept only once it has worked, since the prompt may have been at fault.
        """
        fields = self._fields
        while not _OVERFLOW.search(str(refusal)) and (adapted := self._fix_refused_fields(fields, str(refusal))):
            try:
                reply = await self._post_within_context(fields := adapted, prompt, seed)
            except _REFUSED as error:
                refusal = error
                continue
            if refused := sorted(self._fields.keys() - fields.keys() - {"max_tokens"}):
                self._print_once(f"The server takes no {', '.join(refused)}, so its own defaults apply.")
            self._fields = fields
            return reply
        raise refusal

    async def _post_within_context(self, fields: Fields, prompt: Fields, seed: int) -> Any:
        """Posts a request, and repeats it with fewer tokens if it overflows the server's context."""
        body = fields | prompt | ({"seed": seed} if "seed" in fields else {})
        try:
            return await self._post(body)
        except _REFUSED as error:
            if not (_OVERFLOW.search(str(error)) and (room := await self._tokens_left_in_context(body, str(error)))):
                raise
        return await self._post(_with_max_tokens(body, room))

    def _fix_refused_fields(self, fields: Fields, complaint: str) -> Fields | None:
        """Returns the fields, with those that the server complains of renamed or dropped, or None if none can be.

        Only the seed and fields at their neutral values are dropped.
        """
        named = [name for name in fields if re.search(rf"\b{name}\b", complaint)]
        if "max_tokens" in named and "max_completion_tokens" in complaint:
            return {"max_completion_tokens" if name == "max_tokens" else name: each for name, each in fields.items()}
        idle = [name for name in fields if name == "seed" or fields[name] == _NEUTRAL.get(name, ...)]
        dropped = [name for name in named if name in idle]
        if not dropped and _UNSUPPORTED.search(complaint) and (name := next((n for n in named if n in _NEUTRAL), None)):
            cure = "Leave out --top-k" if name == "top_k" else f"Pass --{name.replace('_', '-')} 1"
            raise UsageError(f"the server does not support {name}={fields[name]:g} for this model. {cure}")
        if not dropped and self._blind_tries and (dropped := [name for name in idle if name in _NEUTRAL_EXTRAS]):
            self._blind_tries -= 1
        return {name: each for name, each in fields.items() if name not in dropped} if dropped else None

    async def _tokens_left_in_context(self, body: Fields, complaint: str) -> int | None:
        """Returns how many tokens of response fit the server's context, or None if that is unknown or no help.

        Only the server can count a chat's tokens, so it is asked for one token.
        """
        stated = _CONTEXT.search(complaint)
        if not (context := self._facts.get("max_model_len") or (stated and int(stated[1]))):
            return None
        reply = await self._post(_with_max_tokens(body, 1))
        reserved = 2 if self._facts.get("owned_by") == "sglang" else 0
        try:
            room = context - int(reply["usage"]["prompt_tokens"]) - reserved
        except (LookupError, TypeError, ValueError):
            raise _Garbled("the reply does not count the prompt's tokens") from None
        self._print_once(f"Responses end at the server's context of {context:,} tokens, before --max-tokens.")
        return room if 0 < room < self._sampling.max_tokens else None

    async def _post(self, body: Fields) -> Any:
        """Posts the body and returns the parsed JSON. It waits out a rate limit, which costs no retry."""
        attempt = 0
        while True:
            try:
                reply = await self._client.post(
                    "completions" if self._chat else "chat/completions", body=body, cast_to=bytes
                )
                self._last_reply = time.monotonic()
                return json.loads(reply)
            except (ValueError, RecursionError):
                raise _Garbled("the reply is not JSON") from None
            except openai.RateLimitError as error:
                if error.code == "insufficient_quota" or time.monotonic() - self._last_reply > _PATIENCE_S:
                    raise UsageError(
                        f"the key's quota is used up, or its rate limit has not lifted for an hour. What was done is "
                        f"kept, so run the same command again later. {self._describe_error(error)}"
                    ) from None
                self._print_once("Waiting for the server's rate limit. A lower --concurrency may avoid it.")
                await asyncio.sleep(_retry_delay(error, attempt))
                attempt += 1

    def _parse_reply(self, reply: Any, prompt: Fields) -> Sample:
        """Turns a server's reply into a sample, or raises if it is garbled or was withheld."""
        try:
            choice, usage = reply["choices"][0], reply.get("usage") or {}
            ending = str(choice.get("finish_reason") or "").lower()
            if ending == "content_filter" or (choice.get("message") or {}).get("refusal"):
                raise SampleFailed("the server's content_filter withheld the response")
            if ending not in ENDINGS:
                raise _Garbled(f"the server ended the response with {ending[:40]}")
            if self._chat:
                found = self._parse_completion(choice, prompt["prompt"])
            else:
                found = self._parse_chat_message(choice, usage)
            found |= {"token_ids": choice.get("token_ids")} if self._sampling.log_probs else {"log_probs": None}
            found |= {"finish_reason": ending, "tokens": usage.get("completion_tokens")}
            sample = Sample(**found, served_by=reply.get("model"))
        except ValidationError as error:
            fault = error.errors()[0]
            raise _Garbled(f"{' '.join(map(str, fault['loc'][:1]))} {fault['msg']}".strip()) from None
        except (LookupError, TypeError, AttributeError):
            raise _Garbled("the reply holds no response") from None
        if self._sampling.log_probs and sample.response and not (sample.log_probs or sample.still_thinking):
            raise UsageError("the server sent no log-probabilities. Leave out --log-probs")
        return sample

    def _parse_chat_message(self, choice: Fields, usage: Fields) -> Fields:
        """Returns a chat reply's text, with its reasoning inside <think> tags, and its log-probabilities."""
        message = choice["message"]
        text = "" if message.get("content") is None else message["content"]
        if isinstance(text, list):
            text = "".join(part["text"] for part in text if part["type"] == "text")
        thinking = (message.get("reasoning_content") or message.get("reasoning") or "").strip()
        hides_thinking = (usage.get("completion_tokens_details") or {}).get("reasoning_tokens")
        still_thinking = bool(thinking or hides_thinking) and not text.strip()
        if thinking:
            text = f"<think>\n{thinking}" + ("" if still_thinking else f"\n</think>\n\n{text.lstrip()}")
        log_probs = [token["logprob"] for token in (choice.get("logprobs") or {}).get("content") or ()]
        return {"response": text, "still_thinking": still_thinking, "log_probs": log_probs}

    def _parse_completion(self, choice: Fields, prompt_ids: list[int]) -> Fields:
        """Returns a plain completion's text and log-probabilities, and whether it has left its thinking open."""
        chat = self._chat
        assert chat
        # The server leaves special tokens out of its text, so only a plain closing tag can be missed.
        closing = chat.tokenizer.encode("</think>", add_special_tokens=False)
        can_tell = "</think>" in chat.tokenizer.decode(closing, skip_special_tokens=True)
        is_open = can_tell and opens_thinking(chat.tokenizer.decode(prompt_ids))
        found = {"response": choice["text"], "still_thinking": is_open and not ends_thinking(choice["text"])}
        return found | {"log_probs": (choice.get("logprobs") or {}).get("token_logprobs")}

    def _print_once(self, text: str) -> None:
        if text not in self._notes:
            self._notes.add(text)
            print(printable(text), file=sys.stderr)

    def _describe_error(self, error: Exception) -> str:
        """Returns the error as short text, with the API key redacted."""
        text = f"garbled reply: {error}" if isinstance(error, _Garbled) else f"{type(error).__name__}: {error}"
        key = os.getenv(KEY_VARIABLE, "").strip()
        return (text.replace(key, "[key]") if key else text)[:300]

    async def close(self) -> None:
        await self._client.close()


def _with_max_tokens(body: Fields, tokens: int) -> Fields:
    """Returns the request's body with its limit on the response set to `tokens`."""
    return body | {"max_tokens" if "max_tokens" in body else "max_completion_tokens": tokens}


def _retry_delay(error: Exception, attempt: int) -> float:
    """Returns the seconds to wait before a retry: as many as the server asks, or else twice as many each time."""
    headers = error.response.headers if isinstance(error, openai.APIStatusError) else {}
    for name, unit in ("retry-after-ms", 0.001), ("retry-after", 1):
        with suppress(KeyError, ValueError):
            if (asked := float(headers[name]) * unit) > 0:
                return min(asked, _LONGEST_WAIT_S)
    return min(_FIRST_WAIT_S * 2 ** min(attempt, 10), _LONGEST_WAIT_S) * random.uniform(0.75, 1)
