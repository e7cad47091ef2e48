"""The reward as the commands call it. A user's scorer runs in other processes, so that one that hangs can be ended."""

import multiprocessing
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import pebble

from verl_brorl.rewards.scorers import find_scorer
from verl_brorl.rewards.scoring import compute_score

TIMEOUT_S = 120.0  # as brorl.rollout.reward_timeout_s
_PROCESSES = 8  # as verl's reward.num_workers


class TimedReward:
    def __init__(self, reward_kwargs: Mapping[str, Any], timeout_s: float = TIMEOUT_S) -> None:
        self._kwargs, self._timeout_s = dict(reward_kwargs), timeout_s
        self._threads = ThreadPoolExecutor()  # our own domains limit their time themselves
        self._processes: pebble.ProcessPool | None = None

    def has_scorer(self, data_source: str) -> bool:
        return callable(find_scorer(data_source, self._kwargs.get("scorers")))

    def submit(self, data_source: str, response: str, gold: Any, extra_info: Any) -> Future[dict[str, float]]:
        row = data_source, response, gold, dict(extra_info or {})
        if not self.has_scorer(data_source):
            return self._threads.submit(compute_score, *row, **self._kwargs)
        if self._processes is None:
            # A plain fork would copy the engine's threads and its hold on the GPU.
            context = multiprocessing.get_context("forkserver")
            context.set_forkserver_preload([__name__, "verl.utils.import_utils"])
            loading = {"initializer": find_scorer, "initargs": ("", self._kwargs["scorers"])}
            self._processes = pebble.ProcessPool(_PROCESSES, context=context, **loading)  # type: ignore[arg-type]
        return self._processes.schedule(compute_score, row, self._kwargs, self._timeout_s)

    def explain(self, error: BaseException) -> str:
        """For whatever a result has raised. As in training, a user's scorer may raise anything."""
        if isinstance(error, TimeoutError) and self._timeout_s in error.args:
            return f"the reward took over {self._timeout_s:g} s; see --reward-timeout"
        return f"the reward failed: {type(error).__name__}: {error}"[:500]

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        if self._processes:
            self._processes.stop()
            self._processes.join()
