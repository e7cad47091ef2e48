"""The process that runs the user's reward function, in place of verl's reward worker.

A call that raises, returns no finite score or outlasts its limit gives a `Fault`. A call that freezes the whole
interpreter ends the process, which Ray restarts.
"""

import asyncio
import ctypes
import faulthandler
import inspect
import math
import os
import pickle
import random
import sys
import threading
import time
import traceback
import zlib
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, TypeVar

import psutil
from omegaconf import DictConfig
from verl.experimental.reward_loop.reward_loop import RewardLoopWorker
from verl.experimental.reward_loop.reward_manager.naive import NaiveRewardManager

from verl_brorl.config.derived import load_settings, uses_our_reward, verl_reward_uses_sandbox
from verl_brorl.rewards.routing import require_confined, verls_right_at
from verl_brorl.rewards.thinking import KeepsThinkingTags
from verl_brorl.rollout.scoring.messages import Fault, LastOutput, Reward, Turn, all_outputs, checked_reward
from verl_brorl.text.prompts import with_question

_CONCURRENT_THREADS = min(32, (os.cpu_count() or 1) + 4)  # as in verl, which uses asyncio's default pool
_CONCURRENT_COROUTINES = 512
_FREEZE_MARGIN_S = 10
_FIRST_WAIT_S, _LONGEST_WAIT_S = 1.0, 60.0  # before a retry

T = TypeVar("T")

MAX_STUCK_CALLS = 32
_TICK_S = 0.05
# Others compete once they use this share of a core. It is far below 1, since a busy machine gives a process no more.
_COMPETING_SHARE = 0.1


class Compressed:
    """An argument that travels compressed, and arrives as `value`.

    Ray cannot restart an actor whose arguments took over 100 kB, and verl's config takes about that.
    """

    def __init__(self, value: Any) -> None:
        self._data = zlib.compress(pickle.dumps(value))

    def __reduce__(self) -> tuple[Any, ...]:
        return _decompress, (self._data,)


def _decompress(data: bytes) -> Any:
    """Returns the value that `Compressed` has pickled and compressed."""
    return pickle.loads(zlib.decompress(data))


class RewardActor(RewardLoopWorker):
    def __init__(self, config: DictConfig, reward_router_address: str | None, most_calls: int | None = None) -> None:
        """Loads the reward function. `most_calls` is this process's share of brorl.rollout.reward_concurrency."""
        super().__init__(config, reward_router_address)
        settings = load_settings(config)
        self._timeout, self._retries = settings.rollout.reward_timeout_s, settings.rollout.reward_retries
        self._is_ours = uses_our_reward(config)
        if self._is_ours:  # any other gets the text that verl would give it
            self.reward_manager.tokenizer = KeepsThinkingTags(self.reward_manager.tokenizer)
        # Our reward has applied the rule already: its `acc` is 1 or 0.
        self._right_at = 1.0 if self._is_ours else settings.right_at
        self._uses_verls_scorer = verl_reward_uses_sandbox(config) is not None
        self._verls_has_service = None if settings.unconfined_code else verl_reward_uses_sandbox(config)
        function = getattr(self.reward_manager, "compute_score", None)
        waits_on_network = inspect.iscoroutinefunction(function) or reward_router_address is not None
        self._slots = asyncio.Semaphore(
            most_calls or (_CONCURRENT_COROUTINES if waits_on_network else _CONCURRENT_THREADS)
        )
        self._calls = TimedCalls(self._timeout)
        self._watchdog: asyncio.Task[None] | None = None
        self._last_sign_of_life = -math.inf

    async def ready(self) -> None:
        """Starts the watchdog and installs the thread-per-call executor, on the first call only."""
        if self._watchdog is None:
            asyncio.get_running_loop().set_default_executor(ThreadPerCall())
            self._watchdog = asyncio.create_task(self._exit_when_frozen())
            await asyncio.sleep(0)

    async def retire(self) -> None:
        """Ends this process and its child processes, for which its stuck calls may be waiting."""
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                child.kill()
        os._exit(0)

    async def _exit_when_frozen(self) -> None:
        """Resets the freeze timer every second, so that the process exits if its event loop stops."""
        while True:
            self._reset_freeze_timer()
            await asyncio.sleep(1)

    def _reset_freeze_timer(self) -> None:
        """Restarts the timer that ends a frozen process, at most once a second."""
        if (now := time.monotonic()) - self._last_sign_of_life >= 1:
            self._last_sign_of_life = now
            # This timer runs in C, so it fires even if a call never lets go of the interpreter.
            faulthandler.dump_traceback_later(self._timeout + _FREEZE_MARGIN_S, exit=True, file=sys.__stderr__ or 2)

    async def score(self, prompt: dict[str, Any], rollouts: dict[int, list[Turn]]) -> dict[int, Reward | Fault]:
        """Returns each rollout's reward or fault.

        Rollouts that it did not start are left out, which means that the process should be replaced.
        """
        await self.ready()
        if self._is_ours and "raw_prompt" in prompt:
            prompt = prompt | {"extra_info": with_question(prompt.get("extra_info"), prompt["raw_prompt"])}
        rewards = await asyncio.gather(*(self._score_with_retries(prompt, *rollout) for rollout in rollouts.items()))
        return {number: reward for number, reward in zip(rollouts, rewards, strict=True) if reward}

    async def _score_with_retries(
        self, prompt: dict[str, Any], number: int, turns: list[Turn]
    ) -> Reward | Fault | None:
        """Scores one rollout, and retries with a growing wait if the reward function raises."""
        reward = await self._score_within_limit(prompt, number, turns)
        for retry in range(self._retries):
            if not (isinstance(reward, Fault) and reward.has_raised):
                break
            # At random, so that the calls that a judge has turned away together do not return together.
            await asyncio.sleep(min(_FIRST_WAIT_S * 4**retry, _LONGEST_WAIT_S) * random.uniform(0.5, 1.5))
            reward = await self._score_within_limit(prompt, number, turns)
        return reward

    async def _score_within_limit(
        self, prompt: dict[str, Any], number: int, turns: list[Turn]
    ) -> Reward | Fault | None:
        """Scores one rollout once, under the time limit. Returns None if stuck calls have clogged the process."""
        async with self._slots:
            if self._calls.is_clogged():
                return None
            reward = await self._calls.run(self._call_reward(prompt | {"session_id": number}, turns))
            return reward or Fault(
                "reward_timeout", f"a reward call outlasted brorl.rollout.reward_timeout_s={self._timeout:g}"
            )

    def _run_reward_manager(self, prompt: dict[str, Any], turns: list[Turn]) -> Awaitable[dict[str, Any]]:
        """Returns the awaitable result of verl's reward manager for one rollout."""
        if type(self.reward_manager) is NaiveRewardManager and self.reward_router_address is None:
            return self.reward_manager.run_single(LastOutput(prompt, turns))
        return self.compute_score(all_outputs(prompt, turns))

    async def _call_reward(self, prompt: dict[str, Any], turns: list[Turn]) -> Reward | Fault:
        """Calls the reward function on one rollout, and returns the checked reward, or a fault if it raises."""
        try:
            if self._verls_has_service is not None:  # the launch cannot see the sources of a user's dataset class
                require_confined(prompt.get("data_source"), self._verls_has_service)
            result = await self._run_reward_manager(prompt, turns)
            right_at = self._right_at
            if self._uses_verls_scorer:
                right_at = verls_right_at(prompt.get("data_source"), right_at)
            return checked_reward(result["reward_score"], result.get("reward_extra_info") or {}, right_at)
        except BaseException:  # from a coroutine, SystemExit would stop the event loop
            return Fault("reward_error", f"the reward function failed:\n{traceback.format_exc()}", has_raised=True)
        finally:
            self._reset_freeze_timer()  # many healthy coroutines in a row can keep the watchdog from its turn


# Runs reward calls side by side in one process, each under a time limit of its own. Calls that compute in Python take
# turns at the interpreter, so 32 of them each take 32 times as long as one alone. A call is therefore charged only its
# share of the time in which it competes with others, and all of any other time.
#
# The commands limit a scorer with a pool of processes. Here that would take a process for each call that waits for a
# judge, and each would have its own copy of the reward's state, such as a cache or a rate limiter.


class _Call:
    def __init__(self) -> None:
        self.task: asyncio.Task[Any]
        self.threads: dict[int, int] = {}  # the CPU clock of each that is running, by the thread's id
        self.started, self.charged_s = time.monotonic(), 0.0
        self.ended = asyncio.Event()  # by returning, or by being late
        self._readings: dict[int, float] = {}

    def new_cpu_s(self) -> float:
        """Returns the CPU seconds that the call's threads have used since this was last asked."""
        before, self._readings = self._readings, {}
        for clock in list(self.threads.values()):
            with suppress(OSError):  # the thread has just ended
                self._readings[clock] = time.clock_gettime(clock)
        return sum(reading - before.get(clock, 0.0) for clock, reading in self._readings.items())

    def interrupt(self) -> None:
        """Cancels the call's task and raises SystemExit in its threads. One blocked outside Python does not notice."""
        self.task.cancel()
        for thread in list(self.threads):
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(SystemExit))


_current_call: ContextVar[_Call] = ContextVar("current_call")


class ThreadPerCall(ThreadPoolExecutor):
    """The default executor of a loop that runs `TimedCalls`. asyncio accepts only this class as one."""

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Runs the function in a new thread, which the current call records so that it can interrupt it."""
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
        """Returns the coroutine's result, or interrupts it and returns None if it outlasts the limit."""
        call = _Call()
        _current_call.set(call)
        call.task = asyncio.create_task(coroutine)
        call.task.add_done_callback(lambda _: call.ended.set())
        self._running.add(call)
        if self._timekeeper is None or self._timekeeper.done():
            self._timekeeper = asyncio.create_task(self._enforce_limits())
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
        """Returns whether stuck calls are many, or go on computing. Only the end of the process gets rid of them."""
        self._stuck = {call for call in self._stuck if call.threads or not call.task.done()}
        self._stuck_cpu_s = self._stuck_cpu_s + sum(call.new_cpu_s() for call in self._stuck) if self._stuck else 0.0
        return len(self._stuck) >= MAX_STUCK_CALLS or self._stuck_cpu_s > self._limit_s

    async def _enforce_limits(self) -> None:
        """Charges each running call its share of the time at every tick, and signals those that are over the limit."""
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
