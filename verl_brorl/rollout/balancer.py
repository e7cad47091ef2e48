"""verl's load balancer, asked for many requests in one call. Alone it takes two of a rollout's three Ray calls."""

import asyncio
import copy
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from verl_brorl.rollout.health import ServerHealth

Route = tuple[str, Any]  # a server's id and its handle
RouteRequest = tuple[str, frozenset[str]]  # its id, and the servers on which it has failed


def _release_and_acquire(
    balancer: Any,
    released: list[str],
    requests: list[RouteRequest],
    suspects: set[str],
    closed: set[str],
    probed: set[str],
) -> list[Route]:
    """Runs in the balancer's process, so it routes by the same counts and sticky sessions as ever."""
    for server_id in released:
        balancer.release_server(server_id)
    routes = []
    for request_id, tried in requests:
        # A retry avoids every doubtful server. Only a first attempt may probe one, since it has retries left.
        routes.append(_acquire_avoiding(balancer, request_id, (suspects | tried, tried) if tried else (closed,)))
        closed = closed | (probed & {routes[-1][0]})
    return routes


def _acquire_avoiding(balancer: Any, request_id: str, choices: tuple[set[str] | frozenset[str], ...]) -> Route:
    """Avoids the first of these sets of servers that leaves another."""
    avoided = next((servers for servers in choices if servers and balancer._servers.keys() - servers), None)
    if not avoided:
        return balancer.acquire_server(request_id)
    others = copy.copy(balancer)
    others._servers = {name: server for name, server in balancer._servers.items() if name not in avoided}
    others._inflight_requests = {name: balancer._inflight_requests[name] for name in others._servers}
    route = others.acquire_server(request_id)
    balancer._inflight_requests[route[0]] += 1
    return route


class BatchedBalancer:
    """Stands in for the balancer's handle. What is asked while one call is under way goes into the next."""

    def __init__(
        self, handle: Any, health: ServerHealth | None = None, tried: Callable[[], frozenset[str]] = frozenset
    ) -> None:
        """`tried` gives the servers on which the calling request has failed."""
        self._handle, self._health, self._tried = handle, health or ServerHealth(), tried
        self._released: list[str] = []
        self._waiting: list[tuple[RouteRequest, asyncio.Future[Route]]] = []
        self._sending: asyncio.Task[None] | None = None
        self.acquire_server = SimpleNamespace(remote=self._acquire)
        self.release_server = SimpleNamespace(remote=self._release)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._handle, name)

    def _acquire(self, request_id: str) -> "asyncio.Future[Route]":
        route: asyncio.Future[Route] = asyncio.get_running_loop().create_future()
        self._waiting.append(((request_id, self._tried()), route))
        self._start_sending()
        return route

    def _release(self, server_id: str) -> None:
        self._released.append(server_id)
        self._start_sending()

    def _start_sending(self) -> None:
        if self._sending is None or self._sending.done():
            self._sending = asyncio.create_task(self._send())

    async def _send(self) -> None:
        while self._released or self._waiting:
            released, waiting, self._released, self._waiting = self._released, self._waiting, [], []
            try:
                requests, health = [request for request, _ in waiting], self._health
                routes = await self._handle.__ray_call__.remote(
                    _release_and_acquire,
                    released,
                    requests,
                    health.suspects(),
                    health.closed(),
                    health.awaiting_probe(),
                )
            except Exception as error:
                for _, future in waiting:
                    if not future.cancelled():
                        future.set_exception(error)
                continue
            for (_, future), route in zip(waiting, routes, strict=True):
                if future.cancelled():
                    self._released.append(route[0])
                else:
                    self._health.sent_to(route[0])
                    future.set_result(route)
