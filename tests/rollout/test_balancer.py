import asyncio
from collections import Counter
from types import SimpleNamespace

import pytest
from verl.workers.rollout.router import GlobalRequestLoadBalancer

from verl_brorl.rollout.servers.client import BatchedBalancer


def batched(balancer, calls):
    """verl's balancer in this process, behind the one method of a Ray handle that is used."""

    async def call(function, *arguments):
        calls.append(arguments)
        await asyncio.sleep(0.01)
        return function(balancer, *arguments)

    return BatchedBalancer(SimpleNamespace(__ray_call__=SimpleNamespace(remote=call)))


def test_many_requests_share_one_call_and_spread_over_the_servers():
    balancer, calls = GlobalRequestLoadBalancer({"a": "A", "b": "B"}), []

    async def scenario():
        client = batched(balancer, calls)
        routes = await asyncio.gather(*(client.acquire_server.remote(request_id=str(n)) for n in range(100)))
        assert Counter(routes) == {("a", "A"): 50, ("b", "B"): 50}
        assert len(calls) == 1
        for server_id, _ in routes:
            client.release_server.remote(server_id=server_id)
        assert await client.acquire_server.remote(request_id="7") == routes[7]

    asyncio.run(scenario())
    assert balancer.get_total_inflight() == 1


def test_a_cancelled_request_gives_its_place_back():
    balancer = GlobalRequestLoadBalancer({"a": "A"})

    async def scenario():
        client = batched(balancer, [])
        cancelled, other = (client.acquire_server.remote(request_id=name) for name in ("cancelled", "other"))
        cancelled.cancel()
        await other
        await client.acquire_server.remote(request_id="later")

    asyncio.run(scenario())
    assert balancer.get_total_inflight() == 2


def test_an_error_reaches_the_requests_and_spares_later_ones():
    balancer = GlobalRequestLoadBalancer({})

    async def scenario():
        client = batched(balancer, [])
        with pytest.raises(RuntimeError, match="No available servers"):
            await client.acquire_server.remote(request_id="early")
        balancer.add_servers({"a": "A"})
        assert await client.acquire_server.remote(request_id="late") == ("a", "A")

    asyncio.run(scenario())
