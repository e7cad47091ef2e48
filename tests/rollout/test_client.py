"""Our client over verl's own clients and balancer, with servers that live in this process."""

import asyncio
from types import SimpleNamespace

import pytest
from verl.workers.rollout.llm_server import FullyAsyncLLMServerClient, LLMServerClient
from verl.workers.rollout.replica import TokenOutput
from verl.workers.rollout.router import GlobalRequestLoadBalancer

from support.handles import Handle
from verl_brorl.rollout.client import RolloutState, current_rollout, reliable_client
from verl_brorl.rollout.manager import default_max_in_flight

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


def test_sglang_is_told_of_a_cancelled_request_until_it_returns(recipe_with):
    async def scenario():
        server, aborted = Server(is_open=False), []
        server.tokenizer_manager = SimpleNamespace(abort_request=aborted.append)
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
