"""What a worker does about failed requests: it rests the servers that keep failing, and ends what it has given up."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ray.exceptions import RayActorError

_FAILURES_BEFORE_REST = 3
_FIRST_REST_S, _LONGEST_REST_S = 1.0, 60.0
# A response may take many minutes, so a probe passes if it has not failed within this time.
_PROBE_S = 5.0

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.05, 2.0


@dataclass
class _FailureState:
    failures: int = 0  # in a row
    cause: str = ""
    rest_s: float = 0.0  # the length of its latest rest
    closed_until: float = 0.0
    needs_probe: bool = False


class ServerHealth:
    """A server that fails at once is always the least loaded, so a balancer would send it nearly everything."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._failing: dict[str, _FailureState] = {}
        self._seen: set[str] = set()

    def failed(self, server: str, cause: str) -> None:
        failing, now = self._failing.setdefault(server, _FailureState()), self._clock()
        failing.failures, failing.cause = failing.failures + 1, cause
        # Requests that were sent before a rest do not lengthen it.
        if failing.failures >= _FAILURES_BEFORE_REST and not failing.needs_probe:
            failing.rest_s = min(2 * failing.rest_s or _FIRST_REST_S, _LONGEST_REST_S)
            failing.closed_until, failing.needs_probe = now + failing.rest_s, True

    def clear(self, server: str) -> None:
        self._failing.pop(server, None)

    def sent_to(self, server: str) -> None:
        self._seen.add(server)
        if (failing := self._failing.get(server)) and failing.needs_probe and self._clock() >= failing.closed_until:
            failing.closed_until, failing.needs_probe = self._clock() + _PROBE_S, False

    def suspects(self) -> set[str]:
        """Those whose latest request failed."""
        return set(self._failing)

    def closed(self) -> set[str]:
        return {server for server, failing in self._failing.items() if self._clock() < failing.closed_until}

    def awaiting_probe(self) -> set[str]:
        return {server for server, failing in self._failing.items() if failing.needs_probe}

    def rested(self) -> dict[str, str]:
        """Each one's last error. When all servers fail, all stay in use."""
        rested = {server: failing.cause for server, failing in self._failing.items() if failing.rest_s}
        return rested if self._seen - rested.keys() else {}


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
    """Ends single requests. verl's own `abort_request` looks for an id in vLLM's table, where each has gained a suffix.

    An abort may overtake its request on the way to the engine, so it is repeated until the request has returned.
    """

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
