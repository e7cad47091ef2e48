"""Ends the driver's wait when a process that the run needs has died, or when nothing moves any more.

verl and TransferQueue wait without limit in many places, so one thread watches, and interrupts whichever wait it is.
"""

import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import ActorDiedError, RayError

from verl_brorl.config.preemption import stop_is_requested
from verl_brorl.errors import Preempted, UsageError

logger = logging.getLogger(__name__)

_INTERVAL_S = 2.0
_UNANSWERED_S = 5.0
# If the interrupt, or the clean-up after it, hangs as well, the driver exits after this long.
_GRACE_S = 30.0
_INTERRUPT = signal.SIGUSR2  # Ray's processes block SIGINT
_STOP_AT_THE_START = "The launch had trained nothing, so there is nothing to save."

# A pass of the model gives no sign of life. It gets extra time, at a rate far below that of any GPU.
_SLOWEST_TOKENS_PER_S = 100


def _engine_has_died(actor: Any) -> bool:
    """Returns True if this server's vLLM engine has failed. The engine is a process that its server outlives."""
    return bool(getattr(getattr(actor, "engine", None), "errored", False))


@dataclass
class _Watched:
    actor: Any
    may_be_busy: bool
    ping: Any = None
    pinged_at: float = 0.0


class Watchdog:
    """Pings Ray actors from a thread, and interrupts the main thread when one has died or the run has stalled."""

    def __init__(self, how_to_resume: Callable[[], str]) -> None:
        """Takes a function that returns a sentence on how to resume, or nothing if the run has no checkpoint."""
        self._how_to_resume = how_to_resume
        self._watched: dict[str, _Watched] = {}
        self._polling = threading.Lock()

    def watch(self, name: str, actor: Any, may_be_busy: bool = False) -> None:
        """Adds a Ray actor to those that are pinged. One that `may_be_busy` is never reported for its silence.

        Such an actor answers only between its calls.
        """
        with self._polling:
            self._watched[name] = _Watched(actor, may_be_busy)

    def unresponsive_actors(self) -> list[str]:
        """Returns the names of the watched actors that have left a ping unanswered for several seconds."""
        return [
            name
            for name, watched in self._watched.items()
            if watched.ping and not watched.may_be_busy and time.monotonic() - watched.pinged_at > _UNANSWERED_S
        ]

    @contextmanager
    def guarding(self, find_stall: Callable[[], str | None] = lambda: None) -> Iterator[None]:
        """Interrupts the block with an error once a watched actor is dead, or `find_stall` returns a cause."""
        exited, causes = threading.Event(), []

        def patrol() -> None:
            while not (cause := self._find_dead_actor() or find_stall()):
                if exited.wait(_INTERVAL_S):
                    return
            if exited.is_set():
                return
            causes.append(cause)
            logger.error("%s", cause)
            deadline = time.monotonic() + _GRACE_S
            while time.monotonic() < deadline:
                if not exited.is_set():
                    signal.pthread_kill(main_thread, _INTERRUPT)
                time.sleep(_INTERVAL_S)
            if not exited.is_set():
                logger.error("The driver does not stop, so it is ended. %s", self._how_to_resume())
            os._exit(1)

        def interrupt(number: int, frame: object) -> None:
            if not exited.is_set():
                raise KeyboardInterrupt  # which no library's `except Exception` swallows

        main_thread = threading.get_ident()
        signal.signal(_INTERRUPT, interrupt)
        threading.Thread(target=patrol, name="brorl-watchdog", daemon=True).start()
        try:
            yield
        except BaseException as error:
            exited.set()
            if isinstance(error, Preempted):
                raise
            if causes == [_STOP_AT_THE_START]:
                raise Preempted(causes[0]) from None
            # A death often shows first as some other error, which does not name it. The first look may find only the
            # answer to an earlier ping.
            if not causes and (death := self._find_dead_actor() or self._find_dead_actor()):
                causes.append(death)
            advice = self._how_to_resume()
            # The same command would meet a UsageError again. Ray prints an error's notes twice, and its message once.
            if not causes and advice and isinstance(error, Exception) and not isinstance(error, UsageError):
                causes.append(
                    f"{error}\n" if type(error) is RuntimeError else "The run has stopped on the error above."
                )
            if causes:
                raise RuntimeError(f"{causes[0]} {advice}".rstrip()) from error
            raise
        finally:
            exited.set()

    def _find_dead_actor(self) -> str | None:
        """Pings the watched actors, and returns a message if one of them or its engine has died."""
        with self._polling:
            for watched in self._watched.values():
                if watched.ping is None:
                    watched.ping = watched.actor.__ray_call__.remote(_engine_has_died)
                    watched.pinged_at = time.monotonic()
            names = {watched.ping: name for name, watched in self._watched.items()}
            for ping in ray.wait(list(names), num_returns=len(names), timeout=1)[0] if names else ():
                self._watched[names[ping]].ping = None
                try:
                    if ray.get(ping):
                        return f"The engine of {names[ping]} died. Its error is in the log above."
                except ActorDiedError as error:
                    return f"The run cannot go on, because {names[ping]} died. Ray says: {error}\n"
                except RayError:  # unreachable for now; Ray will say if it is dead
                    continue
        return None


class Liveness:
    """Stops a run in which a process has died, or which makes no progress."""

    def __init__(self, silence_limit_s: float, how_to_resume: Callable[[], str]) -> None:
        self._limit_s, self._watchdog = silence_limit_s, Watchdog(how_to_resume)
        self._model_pass_s = 0.0
        self._last_movement: tuple[Any, float] = None, 0.0

    def while_starting(self) -> AbstractContextManager[None]:
        """Returns a context that ends the launch if a TransferQueue actor dies or the run is asked to stop."""
        for actor in ray.util.list_named_actors(all_namespaces=True):
            in_this_run = actor["namespace"] in ("transfer_queue", ray.get_runtime_context().namespace)
            if in_this_run and actor["name"].startswith(("TransferQueueController", "TransferQueueStorageUnit")):
                self._watchdog.watch(actor["name"], ray.get_actor(**actor))
        return self._watchdog.guarding(lambda: _STOP_AT_THE_START if stop_is_requested() else None)

    def while_training(
        self, managers: list[Any], actor: Any, position: Callable[[], tuple[int, Any]], interrupt: Callable[[], None]
    ) -> AbstractContextManager[None]:
        """Returns a context that ends the run if a server, load balancer or model worker dies, or progress stalls.

        `managers` are verl's, of the rollout servers. `position` gives the step, and what else shows progress.
        `interrupt` is called from another thread, again and again, once the run has been asked to stop.
        """
        for number, manager in enumerate(managers):
            if manager.get_replicas():
                balancer = "the load balancer of the separate servers" if number else "the load balancer"
                self._watchdog.watch(balancer, manager.global_load_balancer)
            for replica in manager.get_replicas():
                for part, server in enumerate(replica.servers):
                    name = f"rollout server {replica.server_address}{f' (part {part})' if part else ''}"
                    self._watchdog.watch(name, server)
        for rank, worker in enumerate(actor.workers):
            self._watchdog.watch(f"the model worker of rank {rank}", worker, may_be_busy=True)

        def patrol() -> str | None:
            if stop_is_requested():
                interrupt()
            return self._find_stall(position(), managers)

        return self._watchdog.guarding(patrol)

    def extend_stall_timeout(self, tokens_per_gpu: float) -> None:
        """Sets the extra time before a stall is reported, for model passes over this many tokens. 0 takes it back."""
        self._model_pass_s = tokens_per_gpu / _SLOWEST_TOKENS_PER_S

    def _find_stall(self, position: tuple[int, Any], managers: list[Any]) -> str | None:
        """Returns a message with the likely causes if `position` has not changed within the timeout, or else None."""
        if position != self._last_movement[0]:
            self._last_movement = position, time.monotonic()
        if (seconds := time.monotonic() - self._last_movement[1]) <= self._limit_s + self._model_pass_s:
            return None
        signs = [f"{name} does not answer" for name in self._watchdog.unresponsive_actors()] + _describe_open_requests(
            managers
        )
        if self._model_pass_s:
            signs.append("a pass of the model has not ended")
        return (
            f"Nothing has moved for {seconds:.0f} s in step {position[0]}: "
            f"{'; '.join(signs) or 'every process answers, and no server has a request'}. "
            f"If the run was only slow, raise brorl.rollout.silence_timeout_s={self._limit_s:g}."
        )


def _describe_open_requests(managers: list[Any]) -> list[str]:
    """Returns a phrase for each rollout server that has open requests, with their number."""
    loads: dict[str, int] = {}
    for manager in managers:
        with suppress(RayError):
            loads |= ray.get(manager.global_load_balancer.get_status.remote(), timeout=2)["servers"]
    return [f"rollout server {name} has {count} open requests" for name, count in loads.items() if count]
