"""verl's load balancer, asked for many requests in one call. Alone it takes two of a rollout's three Ray calls."""

import asyncio
from types import SimpleNamespace
from typing import Any

Route = tuple[str, Any]  # a server's id and its handle


def _release_and_acquire(balancer: Any, released: list[str], request_ids: list[str]) -> list[Route]:
    """Runs in the balancer's process, so it routes by the same counts and sticky sessions as ever."""
    for server_id in released:
        balancer.release_server(server_id)
    return [balancer.acquire_server(request_id) for request_id in request_ids]


class BatchedBalancer:
    """Stands in for the balancer's handle. What is asked while one call is under way goes into the next."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self._released: list[str] = []
        self._waiting: list[tuple[str, asyncio.Future[Route]]] = []
        self._sending: asyncio.Task[None] | None = None
        self.acquire_server = SimpleNamespace(remote=self._acquire)
        self.release_server = SimpleNamespace(remote=self._release)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._handle, name)

    def _acquire(self, request_id: str) -> "asyncio.Future[Route]":
        route: asyncio.Future[Route] = asyncio.get_running_loop().create_future()
        self._waiting.append((request_id, route))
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
                request_ids = [request_id for request_id, _ in waiting]
                routes = await self._handle.__ray_call__.remote(_release_and_acquire, released, request_ids)
            except Exception as error:
                for _, future in waiting:
                    if not future.cancelled():
                        future.set_exception(error)
                continue
            for (_, future), route in zip(waiting, routes, strict=True):
                if future.cancelled():
                    self._released.append(route[0])
                else:
                    future.set_result(route)
