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
    """A circuit breaker: a server that keeps failing rests for a growing time, and then gets one request as a probe.

    A server that fails at once is always the least loaded, so a balancer would send it nearly everything.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._failing: dict[str, _FailureState] = {}
        self._seen: set[str] = set()

    def record_failure(self, server: str, cause: str) -> None:
        """Counts a failed request. After several in a row, it closes the server for twice as long as the last time."""
        failing, now = self._failing.setdefault(server, _FailureState()), self._clock()
        failing.failures, failing.cause = failing.failures + 1, cause
        # Requests that were sent before a rest do not lengthen it.
        if failing.failures >= _FAILURES_BEFORE_REST and not failing.needs_probe:
            failing.rest_s = min(2 * failing.rest_s or _FIRST_REST_S, _LONGEST_REST_S)
            failing.closed_until, failing.needs_probe = now + failing.rest_s, True

    def mark_healthy(self, server: str) -> None:
        """Forgets the server's failures."""
        self._failing.pop(server, None)

    def record_request(self, server: str) -> None:
        """Records that a request was routed to the server. If its rest is over, that request is its probe."""
        self._seen.add(server)
        if (failing := self._failing.get(server)) and failing.needs_probe and self._clock() >= failing.closed_until:
            failing.closed_until, failing.needs_probe = self._clock() + _PROBE_S, False

    def failing_servers(self) -> set[str]:
        """Returns the servers whose latest request failed."""
        return set(self._failing)

    def closed_servers(self) -> set[str]:
        """Returns the servers that should get no request now, since they are resting or being probed."""
        return {server for server, failing in self._failing.items() if self._clock() < failing.closed_until}

    def awaiting_probe(self) -> set[str]:
        """Returns the servers that have been closed, and have had no trial request since."""
        return {server for server, failing in self._failing.items() if failing.needs_probe}

    def rested(self) -> dict[str, str]:
        """Returns the last error of each server that is out of use. When all fail, all stay in use and it is empty."""
        rested = {server: failing.cause for server, failing in self._failing.items() if failing.rest_s}
        return rested if self._seen - rested.keys() else {}


def _abort_in_sglang(manager: Any, request_id: str) -> None:
    """Aborts one request in SGLang's tokenizer manager, or deletes its state if it has finished."""
    states = getattr(manager, "rid_to_state", {})
    if request_id in states and states[request_id].finished:
        del states[request_id]  # SGLang never forgets a request that was aborted in its queue, nor frees its prompt
    else:
        manager.abort_request(request_id)


def _abort_in_server(server: Any, request_ids: list[str]) -> None:
    """Aborts these requests in a server's engine, whether SGLang or vLLM. Both pass over an unknown id.

    Ray runs this in the server's process, but outside its event loop, which an engine has from its first request on.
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
        """Has the request aborted on the server, in the background."""
        self._requests[request_id] = request
        self._has_new.set()
        if self._sending is None or self._sending.done():
            self._sending = asyncio.create_task(self._send())

    async def _send(self) -> None:
        """Sends the aborts to the server again and again, with a growing pause, until each request has returned."""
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
