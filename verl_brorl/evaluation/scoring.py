"""The reward as the commands call it. A user's scorer runs in other processes, so that one that hangs can be ended."""

import asyncio
import inspect
import multiprocessing
import os
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AsyncExitStack
from typing import Any

import pebble

from verl_brorl.errors import UsageError
from verl_brorl.rewards.routing import find_scorer
from verl_brorl.rewards.scoring import TIMEOUT_S, compute_score

_PROCESSES = 8  # as verl's reward.num_workers
# Before each retry: the seconds to wait, and how many of the processes to take. The last runs alone, which any judge
# that limits its concurrent calls allows.
_RETRIES = ((0.5, 1), (1.0, 1), (2.0, _PROCESSES))


class TimedReward:
    def __init__(self, reward_kwargs: Mapping[str, Any], timeout_s: float = TIMEOUT_S) -> None:
        self._kwargs, self._timeout_s = dict(reward_kwargs), timeout_s
        self._threads = ThreadPoolExecutor()  # our own domains limit their time themselves
        self._processes: pebble.ProcessPool | None = None
        self._places, self._queue = asyncio.Semaphore(_PROCESSES), asyncio.Lock()

    def has_scorer(self, data_source: str) -> bool:
        """Returns whether a user's scorer, and not a built-in reward, judges this data source."""
        return callable(find_scorer(data_source, self._kwargs.get("scorers")))

    async def score(self, data_source: str, response: str, gold: Any, extra_info: Any) -> dict[str, float]:
        """Scores a response. A user's scorer runs in another process, under a time limit and with retries.

        Its result also has a `grade`, which was compared with `right_at`.
        """
        row = data_source, response, gold, dict(extra_info or {})
        if not self.has_scorer(data_source):
            return await asyncio.wrap_future(self._threads.submit(compute_score, *row, **self._kwargs))
        places = 1
        for wait_s, next_places in _RETRIES:
            try:
                return await self._call_scorer(row, places)
            except Exception as error:
                if isinstance(error, UsageError) or self._is_our_timeout(error):
                    raise
            await asyncio.sleep(wait_s)
            places = next_places
        return await self._call_scorer(row, places)

    async def _call_scorer(self, row: tuple[Any, ...], places: int) -> dict[str, float]:
        """Calls the user's scorer once, while holding `places` of the pool's slots to keep other calls out."""
        async with AsyncExitStack() as held:
            async with self._queue:  # two calls that each held some of the places would wait for ever
                for _ in range(places):
                    await held.enter_async_context(self._places)
            return await asyncio.wrap_future(self._schedule(row))

    def _schedule(self, row: tuple[Any, ...]) -> Future[dict[str, float]]:
        """Submits one call of the user's scorer to the process pool, which starts at the first call."""
        if self._processes is None:
            # The fork server imports verl, whose own look for GPUs would leave a scorer unable to use one.
            os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
            # A plain fork would copy the engine's threads and its hold on the GPU.
            context = multiprocessing.get_context("forkserver")
            context.set_forkserver_preload([__name__, "verl.utils.import_utils"])
            loading = {"initializer": find_scorer, "initargs": ("", self._kwargs["scorers"])}
            self._processes = pebble.ProcessPool(_PROCESSES, context=context, **loading)  # type: ignore[arg-type]
        return self._processes.schedule(_score_with_grade, row, self._kwargs, self._timeout_s)

    def _is_our_timeout(self, error: BaseException) -> bool:
        """Returns whether the error comes from our time limit, and not from the scorer's own code."""
        return isinstance(error, TimeoutError) and self._timeout_s in error.args

    def explain(self, error: BaseException) -> str:
        """Describes whatever `score` has raised. As in training, a user's scorer may raise anything."""
        if self._is_our_timeout(error):
            return f"the reward took over {self._timeout_s:g} s; see --reward-timeout"
        return f"the reward failed: {type(error).__name__}: {error}"[:500]

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        if self._processes:
            self._processes.stop()
            self._processes.join()


def _score_with_grade(data_source: str, *row: Any, scorers: Mapping[str, Any], **options: Any) -> dict[str, float]:
    """Scores a response with the user's scorer, and adds as `grade` the scorer's own `acc`, or else its score.

    `compute_score` keeps only the verdict on that.
    """
    scorer, returned = find_scorer(data_source, scorers), None
    if scorer is find_scorer("", {"*": "verl"}):  # its verdict also depends on the source, and costs nothing
        return compute_score(data_source, *row, scorers=scorers, **options)

    def watched(**arguments: Any) -> Any:
        nonlocal returned
        returned = scorer(**arguments)
        returned = asyncio.run(returned) if inspect.iscoroutine(returned) else returned
        return returned

    result = compute_score(data_source, *row, scorers={"*": watched}, **options)
    if returned is None:  # the response was wrong before any scorer saw it
        return result
    acc = returned.get("acc") if isinstance(returned, Mapping) else None
    return result | {"grade": result["score"] if acc is None else float(acc)}
