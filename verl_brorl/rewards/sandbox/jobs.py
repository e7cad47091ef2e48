"""Runs a job in the sandbox that the options name. Equal jobs run once."""

import hashlib
import json
import os
import threading
from typing import Any

from cachetools import LRUCache, cached

from verl_brorl.rewards.sandbox.bubblewrap import SandboxPool
from verl_brorl.rewards.sandbox.script import SandboxError, Toolkit
from verl_brorl.rewards.spec import RewardOptions

CACHE_SIZE = 16_384
# The judge ends a job after 10 time limits of CPU time. A busy machine may need several times that by the clock.
_PATIENCE_IN_LIMITS, _START_S = 50, 60
_CURE = (
    "Install bubblewrap on every node (`apt install bubblewrap libseccomp2`; a container must allow user namespaces), "
    "or start SandboxFusion and name it with reward.sandbox_fusion.url, which is --sandbox-url in the tools"
)


def _start_afresh() -> None:
    global _pool, _run
    _pool = cached({}, lock=threading.Lock())(SandboxPool)
    _run = cached(LRUCache(CACHE_SIZE), key=_key, condition=threading.Condition())(_run_uncached)


def _key(toolkit: Toolkit, job: str, options: RewardOptions) -> tuple[Any, ...]:
    return toolkit, hashlib.sha256(job.encode()).digest(), options


def _run_uncached(toolkit: Toolkit, job: str, options: RewardOptions) -> dict[str, Any]:
    patience_s = _PATIENCE_IN_LIMITS * options.timeout_s + _START_S
    if not options.sandbox_url:
        return _pool(toolkit).run(job, patience_s)
    from verl_brorl.rewards.sandbox import fusion

    return fusion.run(options.sandbox_url, options.sandbox_max_concurrent, toolkit, job, patience_s)


_pool: Any
_run: Any
_start_afresh()
os.register_at_fork(after_in_child=_start_afresh)  # a forked data loader must not talk to its parent's sandboxes


def run_job(toolkit: Toolkit, job: dict[str, Any], options: RewardOptions) -> dict[str, Any]:
    """The report of `inside/judge.py`. Raises `SandboxError` if there is none."""
    limits = {"timeout_s": options.timeout_s, "memory_mb": options.program_memory_mb or options.memory_mb}
    try:
        return _run(toolkit, json.dumps({"preload": []} | job | limits) + "\n", options)
    except SandboxError as error:
        raise SandboxError(f"{error}. Model code runs only in a sandbox. {_CURE}") from error


def require_sandbox(toolkit: Toolkit, options: RewardOptions) -> None:
    if run_job(toolkit, {"sources": ["same = float"], "call": ["same", 1]}, options)["value"] != 1:
        raise SandboxError("the sandbox cannot run a trivial program. Raise reward_kwargs.memory_mb and timeout_s")
