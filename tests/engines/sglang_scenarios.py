"""Drives verl's SGLang server with our client and no Ray, and writes what came of it to results.json.

It is a script because SGLang's stand-ins cannot share a process with vLLM's.

    python sglang_scenarios.py OVERRIDE...
"""

import asyncio
import json
import sys
from pathlib import Path

import cpu_sglang  # noqa: F401
import hydra
import psutil
import ray
from verl.workers.rollout.llm_server import FullyAsyncLLMServerClient, LLMServerClient
from verl.workers.rollout.replica import RolloutMode
from verl.workers.rollout.router import GlobalRequestLoadBalancer
from verl.workers.rollout.sglang_rollout.async_sglang_server import SGLangHttpServer

from support.handles import Handle
from verl_brorl.rollout.servers.client import RolloutState, current_rollout, reliable_client

ROLLOUTS, TOKENS = 6, 100


def client_of(config, handle, stock):
    """With no retries, which would hide a refused id."""
    return reliable_client(stock(config, Handle(GlobalRequestLoadBalancer({"only": handle}))), retries=0)


async def roll_out(client, name, prompt=4, tokens=TOKENS):
    current_rollout.set(RolloutState(name))
    params = {"max_tokens": tokens, "ignore_eos": True, "logprobs": True}
    return len((await client.generate(name, prompt_ids=[1] * prompt, sampling_params=params)).token_ids)


async def start_group(server, client, name):
    """Returns once the engine has them all. It runs two at a time, so the others wait in its queue."""
    group = [asyncio.create_task(roll_out(client, f"{name}-{number}")) for number in range(ROLLOUTS)]
    while sum(request.startswith(name) for request in server.tokenizer_manager.rid_to_state) < ROLLOUTS:
        await asyncio.sleep(0.001)
    return group


def aborted_lengths(handle):
    return [len(output.token_ids) for output in handle.outputs if output.stop_reason == "abort"]


async def partial_rollouts(config, server):
    client = client_of(config, handle := Handle(server), FullyAsyncLLMServerClient)
    group = await start_group(server, client, "partial")
    await server.abort_all_requests()
    await server.resume_generation()
    ends = await asyncio.gather(*group, return_exceptions=True)
    return {"aborted": aborted_lengths(handle), "ends": [end if isinstance(end, int) else str(end) for end in ends]}


async def cancelled_group(config, server):
    client = client_of(config, handle := Handle(server), LLMServerClient)
    for rollout in await start_group(server, client, "cancelled"):
        rollout.cancel()
    await asyncio.wait(client.in_flight)
    await asyncio.gather(*(known.aborter._sending for known in client._servers.values()))
    await roll_out(client, "afterwards", tokens=1)
    kept = [request for request in server.tokenizer_manager.rid_to_state if request.startswith("cancelled")]
    return {"aborted": aborted_lengths(handle), "kept": kept}


async def longest_rows(config, server):
    """Prompt and response together, by max_model_len. For null, the server has put in the model's context."""
    client, context, ends = client_of(config, Handle(server), LLMServerClient), server.config.max_model_len, {}
    for limit in (context // 2, context - 1, context):
        server.config.max_model_len = limit
        ends[limit] = limit - 20 + await roll_out(client, f"long-{limit}", prompt=limit - 20)
    return ends


async def main(overrides):
    with hydra.initialize_config_module("verl.trainer.config", version_base=None):
        config = hydra.compose("ppo_trainer", overrides)
    ray.util.get_node_ip_address = lambda: "127.0.0.1"
    node = config.actor_rollout_ref
    server = SGLangHttpServer(node.rollout, node.model, RolloutMode.HYBRID, [], 0, 0, 1, "0", 0)
    try:
        await server.launch_server()
        scenarios = (partial_rollouts, cancelled_group, longest_rows)
        results = {scenario.__name__: await scenario(config, server) for scenario in scenarios}
        Path("results.json").write_text(json.dumps(results))
    finally:
        for child in psutil.Process().children():  # Python would wait for the engine's processes
            child.kill()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1:]))
