"""Supervision of the verifier processes."""

import contextlib
import os
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from verl_brorl.rewards import compute_score
from verl_brorl.rewards.math import reward
from verl_brorl.rewards.math.pool import QUICK_LANES, Limits, Verdict, Verifier, VerifierPool

pytestmark = pytest.mark.costly

TOWER = ("7", "9^{9^{9^{9}}}")
EASY = (r"\sqrt{4}", "2")


@pytest.fixture(scope="module")
def shared_pool():
    pool = VerifierPool()
    yield pool
    pool.close()


@pytest.fixture
def pool(shared_pool):
    assert shared_pool.ask("compare", EASY, Limits()) is Verdict.RIGHT
    return shared_pool


@pytest.fixture
def requests(monkeypatch):
    """The pairs that reach a verifier."""
    sent, ask = [], Verifier.ask
    monkeypatch.setattr(
        Verifier, "ask", lambda self, task, texts, *rest: sent.append(texts) or ask(self, task, texts, *rest)
    )
    return sent


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def verifiers(pool):
    return [process for process in psutil.Process(pool._server.pid).children() if is_alive(process)]


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_equal_hanging_answers_cost_one_wait_and_are_all_counted(requests):
    with ThreadPoolExecutor(16) as threads:
        results = list(threads.map(lambda _: compute_score("", r"\boxed{9^{9^{9^9}}}", "8", timeout_s=0.3), range(64)))
    assert results == [{"score": 0, "acc": 0, "verifier_timeout": 1, "verifier_error": 0}] * 64
    assert len(requests) == 1


def test_the_cache_is_bounded(requests, monkeypatch):
    monkeypatch.setattr(reward, "_ask", reward.with_cache(reward._ask.__wrapped__, size=2))
    for number in (2, 3, 2, 5, 6, 2):
        compute_score("", rf"\boxed{{\sqrt{{{number}}}}}", "1")
    assert [answer[-2] for _, answer in requests] == list("23562")


def test_time_in_the_queue_does_not_count():
    def score(n):
        return compute_score("", rf"\boxed{{\sqrt{{{n * n}}}}}", n, timeout_s=1)["score"]

    with ThreadPoolExecutor(512) as threads:
        assert sum(threads.map(score, range(1, 513))) == 512


def test_quick_answers_pass_those_that_hang(pool, requests):
    with ThreadPoolExecutor(QUICK_LANES + 1) as threads:
        hanging = [threads.submit(pool.ask, "compare", TOWER, Limits(timeout_s=20)) for _ in range(QUICK_LANES + 1)]
        wait_until(lambda: len(requests) == len(hanging))
        assert pool.ask("compare", EASY, Limits()) is Verdict.RIGHT
        assert not any(future.done() for future in hanging)
        while not all(future.done() for future in hanging):
            for process in verifiers(pool):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            time.sleep(0.1)
    assert {future.result() for future in hanging} == {Verdict.ERROR}  # killed twice, but not by the limit


def test_a_verifier_that_hung_is_ended(pool):
    before = verifiers(pool)
    assert pool.ask("compare", TOWER, Limits(timeout_s=0.2)) is Verdict.OVER_LIMIT
    assert len(psutil.wait_procs(before, timeout=0.2)[0]) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a limit on address space")
def test_memory_is_limited(pool):
    huge = ("7", r"\lfloor 2^{2^{26}} \rfloor")  # an integer of 8 MB
    assert pool.ask("compare", huge, Limits(timeout_s=20, memory_mb=2)) is Verdict.OVER_LIMIT
    assert pool.ask("compare", huge, Limits(timeout_s=20)) is Verdict.WRONG


def test_a_stalled_machine_is_not_a_hanging_answer(pool):
    stalled = verifiers(pool)
    for process in stalled:
        process.suspend()
    threading.Timer(0.8, lambda: [process.resume() for process in stalled if is_alive(process)]).start()
    assert pool.ask("compare", EASY, Limits(timeout_s=0.6)) is Verdict.RIGHT


@pytest.mark.slow
def test_no_reward_is_lost_when_the_processes_are_killed(pool):
    for process in [*verifiers(pool), psutil.Process(pool._server.pid)]:
        process.kill()
    assert pool.ask("compare", EASY, Limits()) is Verdict.RIGHT


def test_verifiers_load_no_torch(pool):
    assert not any("torch" in region.path for region in verifiers(pool)[0].memory_maps())


@pytest.mark.parametrize("python", [shutil.which("false"), os.devnull])
def test_a_verifier_that_cannot_start_raises(python, monkeypatch):
    monkeypatch.setattr(sys, "executable", python)
    with pytest.raises(RuntimeError, match="did not start"):
        VerifierPool().ask("compare", EASY, Limits())


@pytest.mark.slow
def test_busy_verifiers_end_when_the_caller_is_killed():
    script = r"from verl_brorl.rewards import compute_score; compute_score('', '#### 9^{9^{9^9}}', 7, timeout_s=60)"
    caller = psutil.Popen([sys.executable, "-c", script])
    try:
        wait_until(lambda: any(child.cpu_times().user > 0.1 for s in caller.children() for child in s.children()))
        descendants = caller.children(recursive=True)
    finally:
        caller.kill()
        caller.wait()
    wait_until(lambda: not any(map(is_alive, descendants)))


@pytest.mark.slow
def test_a_forked_caller_gets_its_own_verifiers():
    script = r"""
import os, psutil
from verl_brorl.rewards import compute_score
assert compute_score("", r"#### \sqrt{4}", 2)["score"]
if os.fork() == 0:
    os._exit(not (compute_score("", r"#### \sqrt{9}", 3)["score"] and psutil.Process().children()))
assert os.wait()[1] == 0 and compute_score("", r"#### \sqrt{16}", 4)["score"]
"""
    subprocess.run([sys.executable, "-c", script], check=True)
