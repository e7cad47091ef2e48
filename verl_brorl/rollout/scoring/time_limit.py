"""Runs reward calls side by side in one process, each under a time limit of its own.

Calls that compute in Python take turns at the interpreter, so 32 of them each take 32 times as long as one alone.
A call is therefore charged only its share of the time in which it competes with others, and all of any other time.
"""

import asyncio
import ctypes
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")

MAX_STUCK_CALLS = 32
_TICK_S = 0.05
# Others compete once they use this share of a core. It is far below 1, since a busy machine gives a process no more.
_COMPETING_SHARE = 0.1


class _Call:
    def __init__(self) -> None:
        self.task: asyncio.Task[Any]
        self.threads: dict[int, int] = {}  # the CPU clock of each that is running, by the thread's id
        self.started, self.charged_s = time.monotonic(), 0.0
        self.ended = asyncio.Event()  # by returning, or by being late
        self._readings: dict[int, float] = {}

    def new_cpu_s(self) -> float:
        """The CPU time of its threads since this was last asked."""
        before, self._readings = self._readings, {}
        for clock in list(self.threads.values()):
            with suppress(OSError):  # the thread has just ended
                self._readings[clock] = time.clock_gettime(clock)
        return sum(reading - before.get(clock, 0.0) for clock, reading in self._readings.items())

    def interrupt(self) -> None:
        """Ends a busy loop. A thread that is blocked outside Python does not notice."""
        self.task.cancel()
        for thread in list(self.threads):
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(SystemExit))


_current_call: ContextVar[_Call] = ContextVar("current_call")


class ThreadPerCall(ThreadPoolExecutor):
    """The default executor of a loop that runs `TimedCalls`. asyncio accepts only this class as one."""

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()
        threads = _current_call.get(_Call()).threads

        def run() -> None:
            thread = threading.get_ident()
            try:
                threads[thread] = time.pthread_getcpuclockid(thread)
                future.set_result(function(*args, **kwargs))
            except BaseException as error:
                # Passed on as they are, SystemExit would stop the event loop and StopIteration would be lost.
                wrapped = RuntimeError(f"its thread raised {type(error).__name__}")
                wrapped.__cause__ = error
                future.set_exception(wrapped)
            finally:
                threads.pop(thread, None)

        threading.Thread(target=run, daemon=True).start()
        return future


class TimedCalls:
    def __init__(self, limit_s: float) -> None:
        self._limit_s = limit_s
        self._running: set[_Call] = set()
        self._stuck: set[_Call] = set()  # late and interrupted, but not yet seen to end
        self._stuck_cpu_s = 0.0
        self._timekeeper: asyncio.Task[None] | None = None

    async def run(self, coroutine: Coroutine[Any, Any, T]) -> T | None:
        """The coroutine's result, or None if it is late."""
        call = _Call()
        _current_call.set(call)
        call.task = asyncio.create_task(coroutine)
        call.task.add_done_callback(lambda _: call.ended.set())
        self._running.add(call)
        if self._timekeeper is None or self._timekeeper.done():
            self._timekeeper = asyncio.create_task(self._keep_time())
        try:
            await call.ended.wait()
        finally:
            self._running.remove(call)
        if call.task.done():
            return call.task.result()
        call.interrupt()
        await asyncio.sleep(_TICK_S)  # gives the interrupted call time to end
        self._stuck.add(call)
        return None

    def is_clogged(self) -> bool:
        """Whether stuck calls are many, or go on computing. Only the end of the process gets rid of them."""
        self._stuck = {call for call in self._stuck if call.threads or not call.task.done()}
        self._stuck_cpu_s = self._stuck_cpu_s + sum(call.new_cpu_s() for call in self._stuck) if self._stuck else 0.0
        return len(self._stuck) >= MAX_STUCK_CALLS or self._stuck_cpu_s > self._limit_s

    async def _keep_time(self) -> None:
        now, cpu = time.monotonic(), time.process_time()
        while self._running:
            await asyncio.sleep(_TICK_S)
            last, last_cpu, now, cpu = now, cpu, time.monotonic(), time.process_time()
            loop_was_held_up = now - last > 2 * _TICK_S
            for call in self._running:
                own_cpu_s, elapsed_s = call.new_cpu_s(), now - max(last, call.started)
                others_compete = cpu - last_cpu - own_cpu_s > _COMPETING_SHARE * (now - last)
                # A thread that waits for the interpreter keeps waking to ask for it, so its clock moves. The clock of
                # a blocked thread stands still. Coroutines have no clock, and wait whenever the loop does.
                if (others_compete and own_cpu_s > 0) or loop_was_held_up:
                    elapsed_s = min(elapsed_s, max(own_cpu_s, elapsed_s / len(self._running)))
                call.charged_s += elapsed_s
                if call.charged_s > self._limit_s:
                    call.ended.set()
