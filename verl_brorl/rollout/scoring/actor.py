"""The process that runs the user's reward function, in place of verl's reward worker.

A call that raises, returns no finite score or outlasts its limit gives a `Fault`. A call that freezes the whole
interpreter ends the process, which Ray restarts.
"""

import asyncio
import faulthandler
import inspect
import math
import os
import pickle
import sys
import time
import traceback
import zlib
from collections.abc import Awaitable
from contextlib import suppress
from typing import Any

import psutil
from omegaconf import DictConfig
from verl.experimental.reward_loop.reward_loop import RewardLoopWorker
from verl.experimental.reward_loop.reward_manager.naive import NaiveRewardManager

from verl_brorl.config.derived import load_settings, uses_our_reward, verls_scorer_service
from verl_brorl.rewards.scorers import require_confined
from verl_brorl.rollout.scoring.messages import Fault, LastOutput, Reward, Turn, all_outputs, checked_reward
from verl_brorl.rollout.scoring.time_limit import ThreadPerCall, TimedCalls

_CONCURRENT_THREADS = min(32, (os.cpu_count() or 1) + 4)  # as in verl, which uses asyncio's default pool
_CONCURRENT_COROUTINES = 512
_FREEZE_MARGIN_S = 10


class Compressed:
    """An argument that travels compressed, and arrives as `value`.

    Ray cannot restart an actor whose arguments took over 100 kB, and verl's config takes about that.
    """

    def __init__(self, value: Any) -> None:
        self._data = zlib.compress(pickle.dumps(value))

    def __reduce__(self) -> tuple[Any, ...]:
        return _decompress, (self._data,)


def _decompress(data: bytes) -> Any:
    return pickle.loads(zlib.decompress(data))


class RewardActor(RewardLoopWorker):
    def __init__(self, config: DictConfig, reward_router_address: str | None) -> None:
        super().__init__(config, reward_router_address)
        settings = load_settings(config)
        self._timeout = settings.rollout.reward_timeout_s
        # Our reward has applied the rule already: its `acc` is 1 or 0.
        self._right_at = 1.0 if uses_our_reward(config) else settings.right_at
        self._verls_has_service = None if settings.unconfined_code else verls_scorer_service(config)
        function = getattr(self.reward_manager, "compute_score", None)
        waits_on_network = inspect.iscoroutinefunction(function) or reward_router_address is not None
        self._slots = asyncio.Semaphore(_CONCURRENT_COROUTINES if waits_on_network else _CONCURRENT_THREADS)
        self._calls = TimedCalls(self._timeout)
        self._watchdog: asyncio.Task[None] | None = None
        self._last_sign_of_life = -math.inf

    async def ready(self) -> None:
        if self._watchdog is None:
            asyncio.get_running_loop().set_default_executor(ThreadPerCall())
            self._watchdog = asyncio.create_task(self._exit_when_frozen())
            await asyncio.sleep(0)

    async def retire(self) -> None:
        """Ends the process, with any that its stuck calls are waiting for."""
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                child.kill()
        os._exit(0)

    async def _exit_when_frozen(self) -> None:
        while True:
            self._show_life()
            await asyncio.sleep(1)

    def _show_life(self) -> None:
        if (now := time.monotonic()) - self._last_sign_of_life >= 1:
            self._last_sign_of_life = now
            # This timer runs in C, so it fires even if a call never lets go of the interpreter.
            faulthandler.dump_traceback_later(self._timeout + _FREEZE_MARGIN_S, exit=True, file=sys.__stderr__ or 2)

    async def score(self, prompt: dict[str, Any], rollouts: dict[int, list[Turn]]) -> dict[int, Reward | Fault]:
        """Leaves out the rollouts that it did not start, which means that the process should be replaced."""
        await self.ready()
        rewards = await asyncio.gather(*(self._score_one(prompt, *rollout) for rollout in rollouts.items()))
        return {number: reward for number, reward in zip(rollouts, rewards, strict=True) if reward}

    async def _score_one(self, prompt: dict[str, Any], number: int, turns: list[Turn]) -> Reward | Fault | None:
        async with self._slots:
            if self._calls.is_clogged():
                return None
            return await self._calls.run(self._call(prompt | {"session_id": number}, turns)) or Fault(
                "reward_timeout", f"a reward call outlasted brorl.rollout.reward_timeout_s={self._timeout:g}"
            )

    def _run_manager(self, prompt: dict[str, Any], turns: list[Turn]) -> Awaitable[dict[str, Any]]:
        if type(self.reward_manager) is NaiveRewardManager and self.reward_router_address is None:
            return self.reward_manager.run_single(LastOutput(prompt, turns))
        return self.compute_score(all_outputs(prompt, turns))

    async def _call(self, prompt: dict[str, Any], turns: list[Turn]) -> Reward | Fault:
        try:
            if self._verls_has_service is not None:  # the launch cannot see the sources of a user's dataset class
                require_confined(prompt.get("data_source"), self._verls_has_service)
            result = await self._run_manager(prompt, turns)
            return checked_reward(result["reward_score"], result.get("reward_extra_info") or {}, self._right_at)
        except BaseException:  # from a coroutine, SystemExit would stop the event loop
            return Fault("reward_error", f"the reward function failed:\n{traceback.format_exc()}")
        finally:
            self._show_life()  # many healthy coroutines in a row can keep the watchdog from its turn
