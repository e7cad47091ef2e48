"""Runs a job in the sandbox that the options name. Equal jobs run once."""

import hashlib
import json
import os
import threading
from concurrent.futures import Future
from typing import Any

from cachetools import LRUCache, cached

from verl_brorl.rewards.sandbox.local import SandboxPool
from verl_brorl.rewards.sandbox.script import SandboxError, Toolkit
from verl_brorl.rewards.spec import RewardOptions

CACHE_SIZE = 16_384
# Only a sandbox that is stuck should outlast this. A busy machine may need many times a test's CPU time by the clock.
_PATIENCE_IN_LIMITS, _LIMITS_A_TEST, _START_S, _DAY_S = 50, 10, 60, 86_400
_CURE = (
    "Every node needs libseccomp2, and either a kernel with Landlock or bubblewrap with user namespaces "
    "(`apt install bubblewrap libseccomp2`). Or start SandboxFusion and name it with reward.sandbox_fusion.url, "
    "which is --sandbox-url in the tools"
)


def _reset_pools_and_cache() -> None:
    global _pool, _reports, _lock
    _pool = cached({}, lock=threading.Lock())(SandboxPool)
    _reports, _lock = LRUCache(CACHE_SIZE), threading.Lock()


def _run_cached(toolkit: Toolkit, job: str, options: RewardOptions, tests: int) -> dict[str, Any]:
    """Returns the job's report, and runs the job only if no equal one is cached or running.

    A fault or a time-out may be the machine's. It goes to those who wait for it, and is then forgotten.
    """
    key = toolkit, hashlib.sha256(job.encode()).digest(), options
    ours: Future[dict[str, Any]] = Future()
    with _lock:
        report = _reports.setdefault(key, ours)
    if report is ours:
        try:
            ours.set_result(_run_in_sandbox(toolkit, job, options, tests))
        except BaseException as error:
            ours.set_exception(SandboxError(str(error) or "the call that ran an equal program was interrupted"))
            raise
        finally:
            if ours.exception() or ours.result()["timed_out"]:
                with _lock:
                    _reports.pop(key, None)
    return report.result()


def _run_in_sandbox(toolkit: Toolkit, job: str, options: RewardOptions, tests: int) -> dict[str, Any]:
    """Runs the job on SandboxFusion if the options name it, or else in a local sandbox, and returns the report."""
    patience_s = min((_PATIENCE_IN_LIMITS + _LIMITS_A_TEST * tests) * options.timeout_s + _START_S, _DAY_S)
    if not options.sandbox_url:
        return _pool(toolkit).run(job, patience_s)
    from verl_brorl.rewards.sandbox import fusion

    return fusion.run(options.sandbox_url, options.sandbox_max_concurrent, toolkit, job, patience_s)


_pool: Any
_reports: LRUCache[Any, Future[dict[str, Any]]]
_lock: Any
_reset_pools_and_cache()
os.register_at_fork(
    after_in_child=_reset_pools_and_cache
)  # a forked data loader must not talk to its parent's sandboxes


def run_job(toolkit: Toolkit, job: dict[str, Any], options: RewardOptions, tests: int = 0) -> dict[str, Any]:
    """Runs the job in a sandbox, and returns the report of `inside/judge.py`. Raises `SandboxError` without one."""
    limits = {"timeout_s": options.timeout_s, "memory_mb": options.program_memory_mb or options.memory_mb}
    try:
        return _run_cached(toolkit, json.dumps({"preload": []} | job | limits) + "\n", options, tests)
    except SandboxError as error:
        raise SandboxError(f"{error}. Model code runs only in a sandbox. {_CURE}") from error


def require_sandbox(toolkit: Toolkit, options: RewardOptions) -> None:
    """Raises `SandboxError` unless the sandbox can run a trivial program."""
    if run_job(toolkit, {"sources": ["same = float"], "call": ["same", 1]}, options)["value"] != 1:
        raise SandboxError("the sandbox cannot run a trivial program. Raise reward_kwargs.memory_mb and timeout_s")
