"""Our client over verl's own clients and balancer, with servers that live in this process."""

import asyncio
from types import SimpleNamespace
from uuid import uuid4

import pytest
from verl.workers.rollout.llm_server import FullyAsyncLLMServerClient, LLMServerClient
from verl.workers.rollout.replica import TokenOutput
from verl.workers.rollout.router import GlobalRequestLoadBalancer

from support.handles import Handle
from verl_brorl.rollout.manager import default_max_in_flight
from verl_brorl.rollout.servers.batching import BatchedServer, ServesBatches
from verl_brorl.rollout.servers.client import RequestFailed, RolloutState, current_rollout, reliable_client

pytestmark = pytest.mark.costly

ROLLOUT = "actor_rollout_ref.rollout"


class Server:
    """It answers once it is open."""

    def __init__(self, is_open=True):
        self.open, self.requests = asyncio.Event(), []
        if is_open:
            self.open.set()

    async def generate(self, request_id, sampling_params, **prompt):
        self.requests.append((request_id, sampling_params))
        await self.open.wait()
        return TokenOutput(token_ids=[1], stop_reason="completed")

    async def resume_generation(self):
        self.open.set()


def clients_of(config, handles, count=1, stock=LLMServerClient, retries=2):
    balancer = Handle(GlobalRequestLoadBalancer(handles))
    return [reliable_client(stock(config, balancer), retries) for _ in range(count)]


async def roll_out(client, name):
    current_rollout.set(RolloutState(name))
    return await client.generate(name, prompt_ids=[1], sampling_params={})


def test_a_paused_server_can_be_resumed_after_the_hybrid_replicas_have_left(recipe_with):
    config = recipe_with("brorl", f"{ROLLOUT}.max_num_seqs=256", f"{ROLLOUT}.agent.num_workers=4")
    count = default_max_in_flight(config.actor_rollout_ref.rollout, replicas=2)
    assert count > 1000

    async def scenario():
        handle = Handle(server := Server(is_open=False), max_concurrency=1000)
        clients = clients_of(config, {"standalone": handle}, 4, FullyAsyncLLMServerClient)
        rollouts = asyncio.gather(*(roll_out(clients[number % 4], str(number)) for number in range(count)))
        while len(server.requests) < 984:
            await asyncio.sleep(0.05)
        await asyncio.sleep(0.05)
        await asyncio.wait_for(handle.resume_generation.remote(), 5)
        return await rollouts

    assert len(asyncio.run(scenario())) == count


@pytest.mark.parametrize("full_determinism", [False, True])
def test_deterministic_sglang_gets_a_seed_for_each_rollout(recipe_with, full_determinism):
    flags = ("name=sglang", "engine_kwargs.sglang.enable_deterministic_inference=true")
    config = recipe_with("brorl", *(f"{ROLLOUT}.{flag}" for flag in (*flags, f"{full_determinism=}")))

    async def scenario():
        (client,) = clients_of(config, {"only": Handle(server := Server())})
        await asyncio.gather(*(roll_out(client, str(number)) for number in range(8)))
        return {params["sampling_seed"] for _, params in server.requests}

    assert len(asyncio.run(scenario())) == 8


@pytest.mark.parametrize(("engines", "seeds"), [(1, 0), (2, 16)])
def test_vllms_engines_share_a_seed_so_each_request_and_each_resumption_brings_its_own(recipe_with, engines, seeds):
    class Interrupted(Server):
        async def generate(self, prompt_ids, **request):
            await super().generate(**request)
            return TokenOutput(token_ids=[1], stop_reason="aborted" if len(prompt_ids) == 1 else "completed")

    async def scenario():
        config = recipe_with("brorl", f"{ROLLOUT}.data_parallel_size={engines}")
        (client,) = clients_of(config, {"only": Handle(server := Interrupted())}, stock=FullyAsyncLLMServerClient)
        await asyncio.gather(*(roll_out(client, str(number)) for number in range(8)))
        return {params.get("seed") for _, params in server.requests} - {None}

    assert len(asyncio.run(scenario())) == seeds


@pytest.mark.parametrize(("bases", "admitted"), [((Server, ServesBatches), 4096), ((Server,), 984)])
def test_every_engine_of_our_replica_is_filled_and_a_users_own_is_not_flooded(recipe_with, bases, admitted):
    config = recipe_with("brorl", f"{ROLLOUT}.data_parallel_size=8", f"{ROLLOUT}.agent.num_workers=1")
    count = default_max_in_flight(config.actor_rollout_ref.rollout, replicas=1)

    async def scenario():
        server = type("Replica", bases, {})(is_open=False)
        (client,) = clients_of(config, {"only": Handle(server, max_concurrency=count)})
        rollouts = asyncio.gather(*(roll_out(client, str(number)) for number in range(count)))
        arrived = 0
        while not arrived or arrived < len(server.requests):
            arrived = len(server.requests)
            for _ in range(50):
                await asyncio.sleep(0)
        server.open.set()
        await rollouts
        return arrived

    assert asyncio.run(scenario()) == admitted


def test_sglang_is_told_of_a_cancelled_request_until_it_returns(recipe_with):
    async def scenario():
        server, aborted = Server(is_open=False), []
        server.tokenizer_manager = SimpleNamespace(abort_request=aborted.append, event_loop=asyncio.get_running_loop())
        (client,) = clients_of(recipe_with("brorl", f"{ROLLOUT}.name=sglang"), {"only": Handle(server)})
        rollout = asyncio.create_task(roll_out(client, "cancelled"))
        while not server.requests:
            await asyncio.sleep(0.01)
        rollout.cancel()
        while len(aborted) < 2:
            await asyncio.sleep(0.01)
        server.open.set()
        await asyncio.wait(client.in_flight)
        assert set(aborted) == {server.requests[0][0]}

    asyncio.run(asyncio.wait_for(scenario(), 30))


def test_no_fixed_id_is_sent_twice_or_starts_another(recipe_with):
    """SGLang refuses the first, and aborts by prefix."""

    class Interrupted(Server):
        async def generate(self, **request):
            await super().generate(**request)
            return TokenOutput(token_ids=[1], stop_reason="abort" if len(self.requests) == 1 else "stop")

    async def ids_sent():
        config = recipe_with("brorl", f"{ROLLOUT}.name=sglang", f"{ROLLOUT}.full_determinism=true")
        (client,) = clients_of(config, {"only": Handle(server := Interrupted())}, stock=FullyAsyncLLMServerClient)
        current_rollout.set(RolloutState("name"))
        for _ in range(11):
            await client.generate(uuid4().hex, prompt_ids=[1], sampling_params={})
        return [request_id for request_id, _ in server.requests]

    ids = asyncio.run(ids_sent())
    assert [sum(other.startswith(one) for other in ids) for one in ids] == [1] * 12
    assert asyncio.run(ids_sent()) == ids


class Replica(ServesBatches):
    """A broken one fails at once, and so always has the fewest requests. All refuse an empty prompt."""

    def __init__(self, is_broken=False):
        self.is_broken, self.requests = is_broken, 0

    async def generate(self, prompt_ids, **request):
        self.requests += 1
        if self.is_broken or not prompt_ids:
            raise RuntimeError("out of memory")
        await asyncio.sleep(0.02)
        return TokenOutput(token_ids=[1], stop_reason="completed")


async def lost_of(clients, rows, prompt=(1,), in_flight=128):
    slots = asyncio.Semaphore(in_flight)

    async def is_lost(number):
        async with slots:
            current_rollout.set(RolloutState(name := uuid4().hex))
            try:
                await clients[number % len(clients)].generate(name, prompt_ids=list(prompt), sampling_params={})
            except RequestFailed:
                return True
            return False

    return sum(await asyncio.gather(*map(is_lost, range(rows))))


def pool(config, replicas, count=1, retries=2):
    return clients_of(config, {str(n): Handle(replica) for n, replica in enumerate(replicas)}, count, retries=retries)


@pytest.mark.parametrize(("retries", "most_lost"), [(2, 0), (1, 0), (0, 50)])
def test_one_broken_replica_of_8_is_rested(recipe_with, retries, most_lost):
    replicas = [Replica(is_broken=number == 3) for number in range(8)]

    async def scenario():
        clients = pool(recipe_with("brorl"), replicas, 4, retries)
        assert await lost_of(clients, 1024) <= most_lost
        assert [client.health.rested() for client in clients] == [{"3": "out of memory"}] * 4

    asyncio.run(scenario())
    assert replicas[3].requests <= 50
    assert min(replica.requests for replica in replicas if not replica.is_broken) > 1024 / 10


def test_a_rested_replica_gets_one_probe_at_a_time_and_returns_once_it_passes(recipe_with):
    broken, now = Replica(is_broken=True), [0.0]

    async def scenario():
        (client,) = clients = pool(recipe_with("brorl"), [broken, Replica()])
        client.health._clock = lambda: now[0]

        async def requests_after(seconds):
            now[0], broken.requests = now[0] + seconds, 0
            assert await lost_of(clients, 32, in_flight=8) == 0
            return broken.requests

        await requests_after(0)
        # The rests last 1, 2 and 4 seconds.
        assert [await requests_after(seconds) for seconds in (0.9, 0.2, 1.9, 0.2)] == [0, 1, 0, 1]
        broken.is_broken = False
        assert await requests_after(4) > 8
        assert not client.health.rested()

    asyncio.run(scenario())


def test_a_prompt_that_every_replica_refuses_rests_none(recipe_with):
    async def scenario():
        (client,) = clients = pool(recipe_with("brorl"), [Replica() for _ in range(4)])
        assert await lost_of(clients, 64, prompt=()) == 64
        assert not client.health.failing_servers()

    asyncio.run(scenario())


def test_the_only_replica_stays_in_use_however_it_fails(recipe_with):
    replica = Replica(is_broken=True)

    async def scenario():
        (client,) = clients = pool(recipe_with("brorl"), [replica])
        assert (await lost_of(clients, 8), replica.requests, client.health.rested()) == (8, 24, {})
        replica.is_broken = False
        assert await lost_of(clients, 8) == 0

    asyncio.run(scenario())


class Uneven(ServesBatches):
    """It changes its sampling parameters, as vLLM's server does. A prompt names its seconds, or a fault."""

    async def generate(self, prompt_ids, sampling_params, **request):
        if prompt_ids == [-1]:
            raise ValueError("too long")
        if prompt_ids == [-2]:
            raise asyncio.CancelledError
        await asyncio.sleep(prompt_ids[0])
        return sampling_params.pop("max_tokens")


def test_requests_that_share_a_call_neither_wait_for_nor_fail_with_each_other():
    async def scenario():
        server, shared = BatchedServer(handle := Handle(Uneven())), {"max_tokens": 7}
        slow, *others = (server.generate.remote(prompt_ids=[n], sampling_params=shared) for n in (60, 0, -1, 0, -2))
        answers = await asyncio.wait_for(asyncio.gather(*others, return_exceptions=True), 10)
        assert list(map(str, answers)) == ["7", "too long", "7", "CancelledError()"]
        assert (slow.done(), handle.streams) == (False, 1)

    asyncio.run(scenario())


def test_a_server_that_dies_fails_the_requests_that_it_has_not_answered():
    class Dying(Handle):
        async def _stream(self, *arguments):
            yield await anext(super()._stream(*arguments))
            raise ConnectionError("died")

    async def scenario():
        server = BatchedServer(Dying(Uneven()))
        calls = [server.generate.remote(prompt_ids=[n], sampling_params={"max_tokens": 7}) for n in (0, 60, 60)]
        return await asyncio.wait_for(asyncio.gather(*calls, return_exceptions=True), 10)

    assert list(map(str, asyncio.run(scenario()))) == ["7", "died", "died"]
