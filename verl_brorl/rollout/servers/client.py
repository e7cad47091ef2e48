"""verl's client of the rollout servers and its load balancer, with retries, aborts, and a seed for every request."""

import asyncio
import copy
import hashlib
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import ray
from verl.workers.rollout.replica import TokenOutput

from verl_brorl.config.derived import has_deterministic_sglang
from verl_brorl.rollout.servers.batching import BatchedServer, requests_admitted
from verl_brorl.rollout.servers.faults import Aborter, ServerHealth

Route = tuple[str, Any]  # a server's id and its handle
RouteRequest = tuple[str, frozenset[str]]  # its id, and the servers on which it has failed

_FIRST_RETRY_DELAY_S = 0.1
_LONGEST_RETRY_DELAY_S = 5.0


def _release_and_acquire(
    balancer: Any,
    released: list[str],
    requests: list[RouteRequest],
    suspects: set[str],
    closed: set[str],
    probed: set[str],
) -> list[Route]:
    """Releases the servers of finished requests, and returns a server for each new one, avoiding those that fail.

    It runs in the balancer's process, so it routes by the same counts and sticky sessions as ever.
    """
    for server_id in released:
        balancer.release_server(server_id)
    routes = []
    for request_id, tried in requests:
        # A retry avoids every doubtful server. Only a first attempt may probe one, since it has retries left.
        routes.append(_acquire_avoiding(balancer, request_id, (suspects | tried, tried) if tried else (closed,)))
        closed = closed | (probed & {routes[-1][0]})
    return routes


def _acquire_avoiding(balancer: Any, request_id: str, choices: tuple[set[str] | frozenset[str], ...]) -> Route:
    """Acquires a server from verl's balancer, outside the first of these sets of servers that leaves another."""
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
    """Stands in for the balancer's handle, which alone would take two of a rollout's three Ray calls.

    What is asked while one call is under way goes into the next.
    """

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
        """Queues a request for a server, and returns a future of that server's id and handle."""
        route: asyncio.Future[Route] = asyncio.get_running_loop().create_future()
        self._waiting.append(((request_id, self._tried()), route))
        self._start_sending()
        return route

    def _release(self, server_id: str) -> None:
        """Queues the release of a server, for the next call to the balancer."""
        self._released.append(server_id)
        self._start_sending()

    def _start_sending(self) -> None:
        """Starts the task that calls the balancer, unless it is running."""
        if self._sending is None or self._sending.done():
            self._sending = asyncio.create_task(self._send())

    async def _send(self) -> None:
        """Sends the queued releases and acquisitions to the balancer, many in each call, until none is left."""
        while self._released or self._waiting:
            released, waiting, self._released, self._waiting = self._released, self._waiting, [], []
            try:
                requests, health = [request for request, _ in waiting], self._health
                routes = await self._handle.__ray_call__.remote(
                    _release_and_acquire,
                    released,
                    requests,
                    health.failing_servers(),
                    health.closed_servers(),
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
                    self._health.record_request(route[0])
                    future.set_result(route)


class RequestFailed(Exception):
    """A request failed on its last attempt."""


@dataclass
class RolloutState:
    """What the client must know of the rollout that is calling it, which agent loops do not pass on."""

    name: str  # the same in every run, and unique within a run
    requests: int = 0
    retries: int = 0


@dataclass
class _Server:
    """One server, as one worker sees it."""

    handle: BatchedServer
    slots: asyncio.Semaphore
    aborter: Aborter


@dataclass
class _Attempt:
    name: str  # the same in every run, and unique within a run
    tried: frozenset[str]  # the servers on which earlier attempts failed
    server_id: str | None = None
    server_request_id: str | None = None
    sends: int = 0  # a partial rollout is sent again after each update of the weights
    abandoned: bool = False


current_rollout: ContextVar[RolloutState] = ContextVar("current_rollout")
_current_attempt: ContextVar[_Attempt] = ContextVar("current_attempt")


class _Reliable:
    """A mixin that adds retries, aborts and seeds to whichever client class verl chose for the trainer's mode."""

    config: Any

    def __init__(self, config: Any, balancer: Any, retries: int) -> None:
        rollout = config.actor_rollout_ref.rollout
        self.retries, self.health = retries, ServerHealth()
        self.in_flight: set[asyncio.Task[TokenOutput]] = set()
        self._servers: dict[str, _Server] = {}
        self._fixes_ids = rollout.full_determinism
        # The engines of one vLLM replica get one seed, and would draw the same numbers for a prompt's rollouts.
        shares_a_seed = rollout.name == "vllm" and rollout.data_parallel_size > 1
        self._sends_seeds = rollout.full_determinism or shares_a_seed or has_deterministic_sglang(config)
        if not rollout.router_config_path:  # a user's own router may take other arguments, or be asynchronous
            balancer = BatchedBalancer(balancer, self.health, lambda: _current_attempt.get().tried)
        super().__init__(config, balancer)  # type: ignore[call-arg]

    async def generate(self, request_id: str, *, sampling_params: dict[str, Any], **kwargs: Any) -> TokenOutput:
        """Generates a response, and retries on other servers with a growing delay. At last it raises RequestFailed."""
        rollout, tried = current_rollout.get(), frozenset[str]()
        for failures in range(self.retries + 1):
            if failures:
                rollout.retries += 1
                await asyncio.sleep(min(_FIRST_RETRY_DELAY_S * 2 ** (failures - 1), _LONGEST_RETRY_DELAY_S))
            rollout.requests += 1
            # Routing is sticky by id. Under a user's own router, only a new id can lead to another server.
            attempt_id = f"{request_id}-retry{rollout.requests}" if failures else request_id
            # A deterministic run would otherwise give all rollouts of a prompt one id and one seed.
            name = f"{rollout.name}-{rollout.requests}"
            if self._fixes_ids:
                attempt_id = name
            attempt = _Attempt(name, tried)
            try:
                output = await self._run_attempt(attempt, attempt_id, sampling_params=sampling_params, **kwargs)
            except Exception as error:
                cause = error
                if attempt.server_id:
                    self._record_server_failure(attempt.server_id, tried, error)
                    tried |= {attempt.server_id}
                continue
            if output.stop_reason not in ("aborted", "abort"):
                self.health.mark_healthy(str(attempt.server_id))
                return output
            cause = RuntimeError("the server aborted it")
        raise RequestFailed(f"a request failed {self.retries + 1} times, last with: {cause}") from cause

    def _record_server_failure(self, server_id: str, tried: frozenset[str], error: Exception) -> None:
        """Counts a failure against the server, unless the request has failed on another, which is then cleared.

        A request that fails on two servers is itself at fault, as one with too long a prompt is.
        """
        for other in tried - {server_id}:
            self.health.mark_healthy(other)
        if tried <= {server_id}:
            self.health.record_failure(server_id, str(getattr(error, "cause", error)))  # Ray's wrapper adds a traceback

    def _seed_params(self) -> dict[str, int]:
        """Returns the sampling parameter with the current request's own seed, which is the same in every run.

        A partial rollout goes on under a new seed, since the old one may replay its first tokens' random numbers.
        """
        attempt, rollout = _current_attempt.get(), self.config.actor_rollout_ref.rollout
        name = attempt.name if attempt.sends == 1 else f"{attempt.name}/{attempt.sends}"
        seed = int.from_bytes(hashlib.sha256(f"{rollout.seed}-{name}".encode()).digest()[:8]) >> 1
        return {"sampling_seed" if rollout.name == "sglang" else "seed": seed}

    async def _run_attempt(self, attempt: _Attempt, request_id: str, **kwargs: Any) -> TokenOutput:
        """Sends the request once through verl's client, and aborts it in the server if it fails or is cancelled."""
        _current_attempt.set(attempt)
        # Shielded and tracked: a server may sleep only when a cancelled rollout's request has really left it.
        request = asyncio.create_task(super().generate(request_id, **kwargs))  # type: ignore[misc]
        self.in_flight.add(request)
        request.add_done_callback(self._untrack_request)
        try:
            return await asyncio.shield(request)
        except BaseException:
            attempt.abandoned = True
            if attempt.server_id and attempt.server_request_id:
                self._servers[attempt.server_id].aborter.abort(attempt.server_request_id, request)
            raise

    def _untrack_request(self, request: "asyncio.Task[TokenOutput]") -> None:
        """Removes a finished request from `in_flight`, and discards its error."""
        self.in_flight.discard(request)
        if not request.cancelled():
            request.exception()  # an abandoned request's error needs no report

    async def _acquire_server(self, request_id: str, **extra: Any) -> tuple[str, Any]:
        """Acquires a server as verl does, waits for a free slot on it, and returns its id and a batching handle."""
        server_id, server = await super()._acquire_server(request_id, **extra)  # type: ignore[misc]
        if server_id not in self._servers:
            rollout = self.config.actor_rollout_ref.rollout
            handle = BatchedServer(server, self._seed_params if self._sends_seeds else dict)
            slots = max(1, requests_admitted(rollout, handle.serves_batches) // rollout.agent.num_workers)
            self._servers[server_id] = _Server(handle, asyncio.Semaphore(slots), Aborter(server))
        # The limit on all requests is not enough: replicas leave the balancer, and a session sticks to its server.
        await self._servers[server_id].slots.acquire()
        _current_attempt.get().server_id = server_id
        return server_id, self._servers[server_id].handle

    def _release_server(self, server_id: str, request_id: str | None = None) -> None:
        """Frees the request's slot on the server, and releases the server in the balancer."""
        self._servers[server_id].slots.release()
        super()._release_server(server_id, request_id)  # type: ignore[misc]

    def _vllm_request_id(self, request_id: str) -> str:
        """Returns a new id for this send of the request, and keeps it for aborts. An abandoned attempt is cancelled."""
        attempt = _current_attempt.get()
        if attempt.abandoned:
            raise asyncio.CancelledError
        attempt.sends += 1
        # verl keeps this id under full_determinism. SGLang refuses one that it has seen aborted in its queue, and an
        # abort there ends every request whose id starts with the given one, which the last character rules out.
        request_id = f"{request_id}-{attempt.sends}."
        attempt.server_request_id = server_request_id = super()._vllm_request_id(request_id)  # type: ignore[misc]
        return server_request_id


def count_servers(client: Any) -> int:
    return len(ray.get(client._load_balancer.get_all_servers.remote()))


def reliable_client(client: Any, retries: int) -> Any:
    """Returns a client of the same kind and servers that aborts failed requests and retries them on another server."""
    reliable_class = type(f"Reliable{type(client).__name__}", (_Reliable, type(client)), {})
    return reliable_class(client.config, client._load_balancer, retries)
