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
_SLOWEST_TOKENS_A_SECOND = 100


def _engine_has_died(actor: Any) -> bool:
    """vLLM's engine is a process of its own, and its server outlives it."""
    return bool(getattr(getattr(actor, "engine", None), "errored", False))


@dataclass
class _Watched:
    actor: Any
    may_be_busy: bool
    ping: Any = None
    pinged_at: float = 0.0


class Watchdog:
    def __init__(self, how_to_resume: Callable[[], str]) -> None:
        """`how_to_resume` gives a sentence, or nothing if the run has no checkpoint."""
        self._how_to_resume = how_to_resume
        self._watched: dict[str, _Watched] = {}
        self._polling = threading.Lock()

    def watch(self, name: str, actor: Any, may_be_busy: bool = False) -> None:
        """An actor that `may_be_busy` answers only between its calls, so its silence says nothing."""
        with self._polling:
            self._watched[name] = _Watched(actor, may_be_busy)

    def unanswering(self) -> list[str]:
        return [
            name
            for name, watched in self._watched.items()
            if watched.ping and not watched.may_be_busy and time.monotonic() - watched.pinged_at > _UNANSWERED_S
        ]

    @contextmanager
    def guarding(self, find_stall: Callable[[], str | None] = lambda: None) -> Iterator[None]:
        """Raises in the main thread once a watched actor is dead, or `find_stall` returns a cause."""
        left, causes = threading.Event(), []

        def patrol() -> None:
            while not (cause := self._find_death() or find_stall()):
                if left.wait(_INTERVAL_S):
                    return
            if left.is_set():
                return
            causes.append(cause)
            logger.error("%s", cause)
            deadline = time.monotonic() + _GRACE_S
            while time.monotonic() < deadline:
                if not left.is_set():
                    signal.pthread_kill(main_thread, _INTERRUPT)
                time.sleep(_INTERVAL_S)
            if not left.is_set():
                logger.error("The driver does not stop, so it is ended. %s", self._how_to_resume())
            os._exit(1)

        def interrupt(number: int, frame: object) -> None:
            if not left.is_set():
                raise KeyboardInterrupt  # which no library's `except Exception` swallows

        main_thread = threading.get_ident()
        signal.signal(_INTERRUPT, interrupt)
        threading.Thread(target=patrol, name="brorl-watchdog", daemon=True).start()
        try:
            yield
        except BaseException as error:
            left.set()
            if isinstance(error, Preempted):
                raise
            if causes == [_STOP_AT_THE_START]:
                raise Preempted(causes[0]) from None
            # A death often shows first as some other error, which does not name it.
            if not causes and (death := self._find_death() or self._find_death()):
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
            left.set()

    def _find_death(self) -> str | None:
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
    """What the watchdog watches in a run: its processes, and that it moves."""

    def __init__(self, silence_limit_s: float, how_to_resume: Callable[[], str]) -> None:
        self._limit_s, self._watchdog = silence_limit_s, Watchdog(how_to_resume)
        self._model_pass_s = 0.0
        self._last_movement: tuple[Any, float] = None, 0.0

    def while_starting(self) -> AbstractContextManager[None]:
        for actor in ray.util.list_named_actors(all_namespaces=True):
            in_this_run = actor["namespace"] in ("transfer_queue", ray.get_runtime_context().namespace)
            if in_this_run and actor["name"].startswith(("TransferQueueController", "TransferQueueStorageUnit")):
                self._watchdog.watch(actor["name"], ray.get_actor(**actor))
        return self._watchdog.guarding(lambda: _STOP_AT_THE_START if stop_is_requested() else None)

    def while_training(
        self, managers: list[Any], actor: Any, position: Callable[[], tuple[int, Any]], interrupt: Callable[[], None]
    ) -> AbstractContextManager[None]:
        """`managers` are verl's, of the rollout servers. `position` gives the step, and what else shows progress.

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

    def allow_passes(self, tokens_a_gpu: float) -> None:
        self._model_pass_s = tokens_a_gpu / _SLOWEST_TOKENS_A_SECOND

    def _find_stall(self, position: tuple[int, Any], managers: list[Any]) -> str | None:
        if position != self._last_movement[0]:
            self._last_movement = position, time.monotonic()
        if (seconds := time.monotonic() - self._last_movement[1]) <= self._limit_s + self._model_pass_s:
            return None
        signs = [f"{name} does not answer" for name in self._watchdog.unanswering()] + _open_requests(managers)
        if self._model_pass_s:
            signs.append("a pass of the model has not ended")
        return (
            f"Nothing has moved for {seconds:.0f} s in step {position[0]}: "
            f"{'; '.join(signs) or 'every process answers, and no server has a request'}. "
            f"If the run was only slow, raise brorl.rollout.silence_timeout_s={self._limit_s:g}."
        )


def _open_requests(managers: list[Any]) -> list[str]:
    loads: dict[str, int] = {}
    for manager in managers:
        with suppress(RayError):
            loads |= ray.get(manager.global_load_balancer.get_status.remote(), timeout=2)["servers"]
    return [f"rollout server {name} has {count} open requests" for name, count in loads.items() if count]
