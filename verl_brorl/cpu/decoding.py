"""Batched sampling from a transformers model, in the place of vLLM's engine.

Requests that arrive together are decoded together. Each distinct prompt is prefilled once, and finished rows leave.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

# A batch starts once no request has arrived for this long.
_QUIET_SECONDS = 0.03


@dataclass(frozen=True)
class Images:
    """A prompt's images. Requests with equal ones share a prefill."""

    digest: str
    inputs: Callable[[], dict[str, Tensor]] = field(compare=False)  # gives the model's arguments for them


@dataclass(eq=False)
class Request:
    prompt: tuple[int, ...]
    max_tokens: int
    rng: np.random.Generator  # its own, so that a seeded request does not depend on the batch that it joins
    stop_ids: frozenset[int] = frozenset()
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = -1
    images: Images | None = None
    tokens: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    aborted: bool = False

    @property
    def complete(self) -> bool:
        """Returns whether the response has reached its token limit or a stop token."""
        return len(self.tokens) >= self.max_tokens or (bool(self.tokens) and self.tokens[-1] in self.stop_ids)


def sampling_log_probs(logits: Tensor, temperature: float, top_k: int, top_p: float) -> Tensor:
    """Returns log-probabilities after temperature, top-k and top-p, as in vLLM. A temperature of 0 applies none."""
    if temperature == 0:
        return logits.float().log_softmax(-1)
    logits = logits.float() / temperature
    if 0 < top_k < logits.shape[-1]:
        logits = logits.masked_fill(logits < logits.topk(top_k).values[:, -1:], -torch.inf)
    if top_p < 1:
        probs, order = logits.softmax(-1).sort(descending=True)
        beyond = probs.cumsum(-1) - probs >= top_p
        beyond[:, 0] = False
        logits = logits.masked_fill(beyond.scatter(-1, order, beyond), -torch.inf)
    return logits.log_softmax(-1)


def _sample_next_tokens(logits: Tensor, requests: Sequence[Request]) -> None:
    """Samples one token for each request from its row of logits, and appends it with its log-probability."""
    rows_by_setting: dict[tuple[float, int, float], list[int]] = {}
    for row, request in enumerate(requests):
        rows_by_setting.setdefault((request.temperature, request.top_k, request.top_p), []).append(row)
    for (temperature, top_k, top_p), rows in rows_by_setting.items():
        log_probs = sampling_log_probs(logits[rows], temperature, top_k, top_p)
        if temperature == 0:
            tokens = log_probs.argmax(-1, keepdim=True)
        else:
            cumulative = log_probs.exp().cumsum(-1, dtype=torch.float64)
            uniforms = torch.tensor([[requests[row].rng.random()] for row in rows], dtype=torch.float64)
            tokens = torch.searchsorted(cumulative, uniforms * cumulative[:, -1:], right=True)
        chosen = log_probs.gather(-1, tokens)
        for row, token, log_prob in zip(rows, tokens.flatten().tolist(), chosen.flatten().tolist(), strict=True):
            requests[row].tokens.append(token)
            requests[row].log_probs.append(log_prob)


def decode(model: Any, requests: Sequence[Request]) -> Iterator[list[Request]]:
    """Generates the requests' tokens, and after each token yields those that have ended, complete or aborted."""
    batches = defaultdict(list)
    for request in requests:  # the model keeps the positions of one prompt's images at a time
        batches[request.images and (request.images, request.prompt)].append(request)
    for batch in batches.values():
        yield from _decode_batch(model, batch)


@torch.inference_mode()
def _decode_batch(model: Any, requests: Sequence[Request]) -> Iterator[list[Request]]:
    """Generates for requests that fit one batch, with a KV cache, and after each token yields those that ended."""
    images = requests[0].images
    prompts = {prompt: row for row, prompt in enumerate(dict.fromkeys(request.prompt for request in requests))}
    inputs = pad_sequence([torch.tensor(prompt) for prompt in prompts], batch_first=True, padding_side="left")
    mask = (torch.arange(inputs.shape[1], 0, -1) <= torch.tensor([[len(prompt)] for prompt in prompts])).long()
    cache, cache_rows = None, torch.tensor([prompts[request.prompt] for request in requests])
    while True:
        positions = (mask.cumsum(-1) - 1).clamp(min=0)[:, -inputs.shape[1] :]
        context = {"attention_mask": mask, "position_ids": positions}
        if images:  # one prompt has no padding, and only the model knows its positions
            context = images.inputs() if cache is None else {}
        output = model(inputs, past_key_values=cache, use_cache=True, logits_to_keep=1, **context)
        cache = output.past_key_values
        _sample_next_tokens(output.logits[cache_rows, -1], requests)
        ended = [request.complete or request.aborted for request in requests]
        yield [request for request, has_ended in zip(requests, ended, strict=True) if has_ended]
        requests = [request for request, has_ended in zip(requests, ended, strict=True) if not has_ended]
        if not requests:
            return
        cache_rows = cache_rows[~torch.tensor(ended)]
        if not torch.equal(cache_rows, torch.arange(len(mask))):
            cache.reorder_cache(cache_rows)
        mask = torch.nn.functional.pad(mask[cache_rows], (0, 1), value=1)
        cache_rows = torch.arange(len(requests))
        inputs = torch.tensor([request.tokens[-1:] for request in requests])


class BatchingEngine:
    """An asynchronous engine that gathers concurrent requests into batches, and decodes them in a thread."""

    def __init__(self, model: Any, largest_batch: int) -> None:
        self._model, self._largest_batch = model, largest_batch
        self._by_id: dict[str, set[Request]] = defaultdict(set)  # as in vLLM, requests may share an id
        self._futures: dict[Request, asyncio.Future[None]] = {}
        self._waiting: dict[Request, None] = {}  # an ordered set
        self.output_handler: asyncio.Task[None] | None = None  # runs the batches; named as in vLLM
        self._paused = False

    async def generate(self, request_id: str, request: Request) -> None:
        """Queues the request, and returns once it holds its response or is aborted."""
        self._by_id[request_id].add(request)
        future = self._futures[request] = asyncio.get_running_loop().create_future()
        self._waiting[request] = None
        self._start_batches()
        try:
            await future
        finally:
            self._by_id[request_id].discard(request)
            if not self._by_id[request_id]:
                del self._by_id[request_id]

    async def abort(self, request_id: str) -> None:
        self._abort(self._by_id.get(request_id, ()))

    async def pause(self) -> None:
        """Ends all requests with the tokens that they have. New ones wait for `resume`."""
        self._paused = True
        self._abort(self._futures)
        await self.drain()

    def resume(self) -> None:
        self._paused = False
        self._start_batches()

    async def drain(self) -> None:
        """Waits until no batch is running."""
        if self.output_handler is not None:
            await self.output_handler

    def _abort(self, requests: Iterable[Request]) -> None:
        """Marks the requests as aborted, and finishes at once those that are still queued."""
        for request in list(requests):
            request.aborted = True
            if request in self._waiting:
                del self._waiting[request]
                self._finish([request])

    def _start_batches(self) -> None:
        """Starts the task that runs the batches, unless it is running."""
        if self.output_handler is None or self.output_handler.done():
            self.output_handler = asyncio.create_task(self._run_batches())

    async def _run_batches(self) -> None:
        """Decodes the queued requests in batches, each once it is full or no more requests arrive."""
        seen = 0
        while self._waiting and not self._paused:
            if seen < len(self._waiting) < self._largest_batch:
                seen = len(self._waiting)
                await asyncio.sleep(_QUIET_SECONDS)
                continue
            batch, seen = list(self._waiting)[: self._largest_batch], 0
            for request in batch:
                del self._waiting[request]
            try:
                await asyncio.to_thread(self._decode_and_finish, batch, asyncio.get_running_loop())
            except Exception as error:
                for request in batch:
                    if request in self._futures:
                        self._futures.pop(request).set_exception(error)

    def _decode_and_finish(self, batch: list[Request], loop: asyncio.AbstractEventLoop) -> None:
        """Decodes a batch in this thread, and has the event loop finish each request as it ends."""
        for ended in decode(self._model, batch):
            loop.call_soon_threadsafe(self._finish, ended)

    def _finish(self, requests: list[Request]) -> None:
        """Wakes the `generate` calls that wait for these requests."""
        for request in requests:
            if not (future := self._futures.pop(request)).cancelled():
                future.set_result(None)
