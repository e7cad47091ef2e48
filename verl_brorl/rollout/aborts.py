"""Ends single requests in a rollout server.

verl's own `abort_request` cannot: it looks the id up in vLLM's table, where every id has gained a suffix.
"""

import asyncio
from contextlib import suppress
from typing import Any

from ray.exceptions import RayActorError

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.05, 2.0


def _abort_in_sglang(manager: Any, request_id: str) -> None:
    states = getattr(manager, "rid_to_state", {})
    if request_id in states and states[request_id].finished:
        del states[request_id]  # SGLang never forgets a request that was aborted in its queue, nor frees its prompt
    else:
        manager.abort_request(request_id)


def _abort_in_server(server: Any, request_ids: list[str]) -> None:
    """Ray runs this in the server's process, but outside its event loop, which an engine has from its first request on.

    Both engines pass over an id that they do not know.
    """
    sglang, engine = getattr(server, "tokenizer_manager", None), getattr(server, "engine", None)
    for request_id in request_ids:
        if loop := getattr(sglang, "event_loop", None):
            loop.call_soon_threadsafe(_abort_in_sglang, sglang, request_id)
        elif task := getattr(engine, "output_handler", None):  # vLLM and the CPU server
            asyncio.run_coroutine_threadsafe(server.engine.abort(request_id), task.get_loop())


class Aborter:
    """An abort may overtake its request on the way to the engine, so it is repeated until the request has returned."""

    def __init__(self, server: Any) -> None:
        self._server = server
        self._requests: dict[str, asyncio.Future[Any]] = {}
        self._has_new = asyncio.Event()
        self._sending: asyncio.Task[None] | None = None

    def abort(self, request_id: str, request: "asyncio.Future[Any]") -> None:
        self._requests[request_id] = request
        self._has_new.set()
        if self._sending is None or self._sending.done():
            self._sending = asyncio.create_task(self._send())

    async def _send(self) -> None:
        pause = _FIRST_PAUSE_S
        while self._requests:
            pause = _FIRST_PAUSE_S if self._has_new.is_set() else min(2 * pause, _LONGEST_PAUSE_S)
            self._has_new.clear()
            request_ids = list(self._requests)
            self._requests = {name: request for name, request in self._requests.items() if not request.done()}
            with suppress(RayActorError):  # a dead server has nothing left to abort
                await self._server.__ray_call__.remote(_abort_in_server, request_ids)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._has_new.wait(), pause)
