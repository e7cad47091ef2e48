"""The real actor and its client, with a stand-in for Ray between them."""

import asyncio
import faulthandler
import itertools
import pickle
import string
import threading
import time
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from ray.exceptions import RayActorError
from verl.experimental.reward_loop.reward_manager.naive import NaiveRewardManager

from support import tiny
from verl_brorl.rewards import compute_score
from verl_brorl.rollout.scoring import actor as reward_actor_module
from verl_brorl.rollout.scoring.actor import Compressed, RewardActor
from verl_brorl.rollout.scoring.client import RewardClient
from verl_brorl.rollout.scoring.messages import LastOutput, Turn, all_outputs

pytestmark = pytest.mark.costly

PROMPT = {"data_source": "sums", "reward_model": {"ground_truth": "1"}, "extra_info": {}}


def rollouts(numbers):
    """Each response is its rollout's number."""
    return {number: [Turn(np.array([0]), np.array([number]), 1, {})] for number in numbers}


def kinds(rewards):
    return {number: getattr(reward, "kind", "scored") for number, reward in rewards.items()}


def compute(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        sum(range(1000))


@pytest.fixture
def over():
    """Set when the test ends, which releases its stuck calls."""
    event = threading.Event()
    yield event
    event.set()


@pytest.fixture
def make_actor(recipe_with, monkeypatch):
    """A actor whose reward function takes the rollout's number. Call it inside the event loop."""
    monkeypatch.setattr(faulthandler, "dump_traceback_later", lambda *_, **__: None)  # it would end pytest

    def make(function, limit_s, threads=32, most_calls=None):
        async def coroutine(solution_str, **_):
            return await function(solution_str)

        def load(self):
            reward = coroutine if asyncio.iscoroutinefunction(function) else lambda **row: function(row["solution_str"])
            tokenizer = SimpleNamespace(decode=lambda ids, **_: ids.tolist()[0], added_tokens_decoder={})
            self.reward_manager = NaiveRewardManager(self.config, tokenizer, reward)

        monkeypatch.setattr(RewardActor, "_init_reward_fn", load)
        monkeypatch.setattr(reward_actor_module, "_CONCURRENT_THREADS", threads)
        monkeypatch.setattr(reward_actor_module, "_FIRST_WAIT_S", 0.01)
        return RewardActor(recipe_with("grpo", f"brorl.rollout.reward_timeout_s={limit_s}"), None, most_calls)

    return make


@pytest.fixture
def score(make_actor):
    def score(function, count, limit_s):
        async def run():
            return await asyncio.wait_for(make_actor(function, limit_s).score(PROMPT, rollouts(range(count))), 60)

        return kinds(asyncio.run(run()))

    return score


def test_calls_that_share_the_interpreter_are_not_late_for_waiting_on_each_other(score):
    together = threading.Barrier(32)

    def reward(number):
        together.wait()
        compute(0.2)
        return 1

    assert set(score(reward, 32, limit_s=3).values()) == {"scored"}


@pytest.mark.parametrize("work", [compute, time.sleep])
def test_coroutines_that_hold_up_the_loop_do_not_make_each_other_late(score, work):
    async def reward(number):
        work(0.04)
        await asyncio.sleep(0.01)
        return 1

    assert set(score(reward, 48, limit_s=1).values()) == {"scored"}


def test_calls_that_wait_run_side_by_side(score):
    together = threading.Barrier(32)
    assert set(score(lambda number: together.wait(30), 32, limit_s=30).values()) == {"scored"}


def test_calls_that_spin_block_or_poll_are_late_beside_each_other(score, over):
    def reward(number):
        while number in (0, 1) and not over.is_set():
            pass
        if number == 2:
            over.wait()
        while number == 3 and not over.is_set():
            time.sleep(0.01)
        return 1

    assert score(reward, 5, limit_s=0.5) == dict.fromkeys(range(4), "reward_timeout") | {4: "scored"}


def test_a_coroutine_that_ignores_cancellation_or_exits_costs_its_row(score, over):
    async def reward(number):
        if number == 0:
            try:
                await asyncio.sleep(100)
            except asyncio.CancelledError:
                await asyncio.sleep(100)
        if number == 1:
            raise SystemExit
        return 1

    assert score(reward, 3, limit_s=0.5) == {0: "reward_timeout", 1: "reward_error", 2: "scored"}


def test_the_config_travels_in_few_enough_bytes_for_ray_to_restart_a_actor(recipe_with):
    config = recipe_with("brorl_plus")
    sent = pickle.dumps(Compressed(config))
    assert len(sent) < 50_000
    assert pickle.loads(sent) == config


class Actor:
    """As a Ray actor that restarts: its end fails the calls in flight, and all others until `ready`."""

    def __init__(self, start):
        self._start, self._process, self._calls, self.starts = start, None, set(), 0
        self.score = SimpleNamespace(remote=self._score)
        self.retire = SimpleNamespace(remote=self._retire)
        self.ready = SimpleNamespace(options=lambda **_: SimpleNamespace(remote=self.restart))

    async def restart(self):
        if self._process is None:
            self._process, self.starts = self._start(), self.starts + 1

    def die(self):
        self._process = None
        for call in self._calls:
            call.cancel()

    async def _retire(self):
        self.die()
        raise RayActorError

    async def _score(self, *arguments):
        if self._process is None:
            raise RayActorError
        self._calls.add(call := asyncio.create_task(self._process.score(*arguments)))
        await asyncio.wait([call])
        if call.cancelled():
            raise RayActorError
        return call.result()


async def score_jobs(actor, *jobs):
    await actor.restart()
    client = RewardClient(actor)
    results = await asyncio.wait_for(asyncio.gather(*(client.score(PROMPT, rollouts(job)) for job in jobs)), 60)
    return kinds(dict(itertools.chain.from_iterable(result.items() for result in results)))


def test_the_process_is_replaced_before_blocked_threads_pile_up_and_no_row_pays(make_actor, over):
    calls, blocked_in = Counter(), Counter()

    def reward(number):
        calls[number] += 1
        if number % 4:
            blocked_in[actor.starts] += 1
            over.wait()
        return 1

    actor = Actor(lambda: make_actor(reward, limit_s=0.5))
    results = asyncio.run(score_jobs(actor, range(40), range(40, 80), range(80, 120)))
    assert results == {number: "reward_timeout" if number % 4 else "scored" for number in range(120)}
    assert set(calls.values()) == {1}
    assert max(blocked_in.values()) < 64


def test_the_process_is_replaced_when_a_late_call_goes_on_computing(make_actor, over):
    spent = threading.Event()

    def reward(number):
        if number == 0:
            try:
                compute(60)
            except BaseException:
                compute(0.6)
                spent.set()
                over.wait()
        return 1

    async def run():
        first = await score_jobs(actor, [0])
        await asyncio.to_thread(spent.wait, 30)
        return first | await score_jobs(actor, [1])

    actor = Actor(lambda: make_actor(reward, limit_s=0.4))
    assert asyncio.run(run()) == {0: "reward_timeout", 1: "scored"}
    assert actor.starts == 2


def test_a_call_that_ends_its_process_costs_its_row_only(make_actor):
    async def reward(number):
        if number == 5:
            actor.die()
        return 1

    actor = Actor(lambda: make_actor(reward, limit_s=30))
    results = asyncio.run(score_jobs(actor, range(4), range(4, 8)))
    assert results == dict.fromkeys(range(8), "scored") | {5: "reward_error"}


def test_the_default_manager_makes_the_same_call_from_the_last_output_as_from_all(recipe_with):
    turns = [Turn(np.array([1, 2]), np.array([3, 4, 5]), 2, {}), Turn(np.array([1]), np.array([6, 7]), 4, {"tool": 1})]
    prompt = PROMPT | {"extra_info": {"index": 9}, "reward_scores": {"judge": 0.5}}

    async def call(form):
        tokenizer = SimpleNamespace(decode=lambda ids, **_: ids.tolist())
        manager = NaiveRewardManager(recipe_with("grpo"), tokenizer, lambda **arguments: arguments | {"score": 1})
        return (await manager.run_single(form(prompt, turns)))["reward_extra_info"]

    arguments = asyncio.run(call(LastOutput))
    assert arguments == asyncio.run(call(all_outputs))
    assert (arguments["solution_str"], arguments["extra_info"]["tool"]) == ([6, 7], 1)
    assert prompt["extra_info"] == {"index": 9}


def test_a_call_that_raises_is_tried_twice_more_and_calls_keep_to_their_share(make_actor):
    calls, running = Counter(), [0]

    async def judge(number):
        calls[number] += 1
        running.append(running[-1] + 1)
        await asyncio.sleep(0.005)
        running.append(running[-1] - 1)
        if calls[number] <= number % 4:
            raise ConnectionError("429")
        return 1.0

    async def run():
        return await make_actor(judge, 60, most_calls=3).score(PROMPT, rollouts(range(16)))

    assert kinds(asyncio.run(run())) == {n: "reward_error" if n % 4 == 3 else "scored" for n in range(16)}
    assert (max(running), max(calls.values())) == (3, 3)


@pytest.mark.parametrize(("opening", "closing"), [("<|channel>thought", "<channel|>"), ("[THINK]", "[/THINK]")])
def test_our_reward_gets_the_question_and_the_special_tokens_around_the_thinking(
    recipe_with, monkeypatch, opening, closing
):
    tokenizer = tiny.make_tokenizer(string.printable)
    tokenizer.add_tokens([opening.removesuffix("thought"), closing], special_tokens=True)
    manager = lambda self: setattr(self, "reward_manager", NaiveRewardManager(self.config, tokenizer, compute_score))  # noqa: E731
    monkeypatch.setattr(RewardActor, "_init_reward_fn", manager)
    monkeypatch.setattr(faulthandler, "dump_traceback_later", lambda *_, **__: None)
    texts = [
        f"{opening} \\boxed{{12}}{closing}I give up.",
        f"{opening} \\boxed{{5}}{closing}#### 12",
        "\\boxed{3 \\cdot 4}",
    ]
    turns = {
        n: [Turn(np.array([0]), np.array(tokenizer.encode(text + tiny.EOS)), 1, {})] for n, text in enumerate(texts)
    }
    prompt = PROMPT | {"reward_model": {"ground_truth": "12"}, "raw_prompt": [{"role": "user", "content": "3*4 = ?"}]}

    async def run():
        return await RewardActor(recipe_with("grpo"), None).score(prompt, turns)

    assert [reward.score for reward in asyncio.run(run()).values()] == [0, 1, 0]
