"""verl's vLLM server and the CPU server pass the same tests, alone and under our client. No Ray is started."""

import asyncio
import copy
import os
import time
from types import SimpleNamespace

import pytest
import ray
import torch
from transformers import AutoModelForCausalLM
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.rollout.llm_server import FullyAsyncLLMServerClient, LLMServerClient
from verl.workers.rollout.replica import RolloutMode, RolloutReplicaRegistry
from verl.workers.rollout.router import GlobalRequestLoadBalancer

from support.engines import VLLM
from support.handles import Handle
from verl_brorl.cpu.server import CpuServer
from verl_brorl.rollout.manager import default_max_in_flight
from verl_brorl.rollout.servers.batching import register_vllm_replica, vllm_server_class
from verl_brorl.rollout.servers.client import RolloutState, current_rollout, reliable_client

PROMPT, LONG, SECONDS_A_TOKEN = [1, 2, 3, 4], 200, 0.05


@pytest.fixture(scope="module")
def config(compose, inputs):
    model = (f"actor_rollout_ref.model.path={inputs}/model", "actor_rollout_ref.model.external_lib=null")
    lengths = ("data.max_prompt_length=8", "data.max_response_length=6")
    return compose("+recipe=cpu", "actor_rollout_ref.rollout.load_format=auto", *model, *lengths, *VLLM)


@pytest.fixture(scope="module")
def run():
    """Runs a coroutine, always in the event loop that the server lives in."""
    with asyncio.Runner() as runner:
        yield lambda coroutine: runner.run(asyncio.wait_for(coroutine, 300))


class Vllm:
    async def start(self, node):
        from verl.workers.rollout.vllm_rollout.vllm_async_server import vLLMHttpServer

        server_class = vllm_server_class(vLLMHttpServer)
        self.server = server_class(node.rollout, node.model, RolloutMode.HYBRID, [], 0, 0, 1, 1, "0")
        await self.server.launch_server()

    async def load(self, weights):
        from verl.workers.rollout.vllm_rollout.bucketed_weight_transfer import BucketedWeightSender

        socket = f"ipc:///tmp/rl-colocate-zmq-{os.getpid()}-replica-0-rank-0.sock"
        sending = BucketedWeightSender(socket, 8, use_shm=True).async_send_weights(weights.items())
        receiving = self.server.collective_rpc("update_weights_from_ipc", kwargs={"use_shm": True})
        await asyncio.gather(receiving, asyncio.to_thread(asyncio.run, sending))

    def stop(self):
        self.server.engine.shutdown()


class Cpu:
    async def start(self, node):
        self.server = CpuServer(omega_conf_to_dataclass(node.rollout), node.model, replica_rank=0)
        self.server.model.register_forward_hook(lambda *_: time.sleep(SECONDS_A_TOKEN))

    async def load(self, weights):
        await self.server.load_weights(weights, None)

    def stop(self):
        pass


@pytest.fixture(scope="module", params=[Vllm, Cpu])
def backend(request, config, run):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CPU_VLLM_STEP_DELAY", str(SECONDS_A_TOKEN))
        patch.setattr(ray, "get_runtime_context", lambda: SimpleNamespace(get_job_id=lambda: str(os.getpid())))
        patch.setattr(ray.util, "get_node_ip_address", lambda: "127.0.0.1")
        backend = request.param()
        run(backend.start(config.actor_rollout_ref))
        run(generate(backend.server))  # the first request is slow
        yield backend
        backend.stop()


@pytest.fixture
def server(backend):
    return backend.server


@pytest.fixture(scope="module")
def model(inputs):
    return AutoModelForCausalLM.from_pretrained(inputs / "model")


def generate(server, prompt=PROMPT, **params):
    params = {"logprobs": True, "ignore_eos": True} | params
    return server.generate(prompt_ids=prompt, sampling_params=params, request_id="shared by all")


@torch.no_grad()
def log_probs_of(model, tokens, temperature=1.0):
    logits = model(torch.tensor([PROMPT + tokens])).logits[0, len(PROMPT) - 1 : -1] / temperature
    return pytest.approx(logits.log_softmax(-1)[range(len(tokens)), tokens].tolist(), abs=1e-4)


@pytest.mark.parametrize(("asked", "used"), [(1.0, 1.0), (0.6, 0.6), (0.0, 1.0), (0.001, 0.01)])
def test_log_probabilities_follow_the_temperature(run, server, model, asked, used):
    output = run(generate(server, temperature=asked))
    assert (output.log_probs, output.stop_reason) == (log_probs_of(model, output.token_ids, used), "completed")


@pytest.mark.parametrize(
    ("prompt", "params", "length"), [(4, {}, 6), (11, {}, 3), (11, {"max_tokens": 9}, 9), (254, {"max_tokens": 9}, 2)]
)
def test_length_limits(run, server, prompt, params, length):
    assert len(run(generate(server, [1] * prompt, **params)).token_ids) == length


@pytest.mark.parametrize("params", [{"top_p": 7.0}, {"top_p": 0.0}, {"temperature": 2.5}, {"top_k": -2}])
def test_a_parameter_out_of_range_is_an_error(run, server, params):
    with pytest.raises(ValueError, match=next(iter(params))):
        run(generate(server, **params))


def test_sleep_ends_requests_and_gives_up_the_weights(run, backend, server, model):
    async def scenario():
        running = asyncio.create_task(generate(server, max_tokens=LONG))
        await asyncio.sleep(0.3)
        await server.sleep()
        await server.wake_up()
        without_weights = await generate(server)
        await server.sleep()
        await server.wake_up(["weights"])
        await backend.load(model.state_dict())
        await server.wake_up(["kv_cache"])
        return await running, without_weights, await generate(server)

    interrupted, without_weights, reloaded = run(scenario())
    assert interrupted.stop_reason == "aborted"
    assert without_weights.log_probs != log_probs_of(model, without_weights.token_ids)
    assert reloaded.log_probs == log_probs_of(model, reloaded.token_ids)


@pytest.mark.parametrize(("reject", "late"), [(False, "completed"), (True, "aborted")])
def test_aborting_all_keeps_their_tokens_and_holds_or_rejects_later_requests(run, server, model, reject, late):
    async def scenario():
        first = asyncio.create_task(generate(server, max_tokens=LONG))
        await asyncio.sleep(1)
        await server.abort_all_requests(reject_request=reject)
        second = asyncio.create_task(generate(server))
        await asyncio.sleep(0.5)
        assert second.done() == reject
        await server.resume_generation()
        return await first, await second

    first, second = run(scenario())
    assert (first.stop_reason, second.stop_reason) == ("aborted", late)
    assert 0 < len(first.token_ids) < LONG
    assert first.log_probs == log_probs_of(model, first.token_ids)


def test_aborting_all_does_not_wait_for_the_queue_to_reach_a_slot(run, config, backend, server, monkeypatch):
    if not isinstance(backend, Vllm):
        pytest.skip("only verl's server waits")
    pause, left_waiting = server.engine.pause_generation, []

    def noting(**options):
        left_waiting.append(server._admitting)  # above 0 if verl has given up, after 60 s
        return pause(**options)

    monkeypatch.setattr(server.engine, "pause_generation", noting)

    async def scenario():
        count = config.actor_rollout_ref.rollout.max_num_seqs + 8
        requests = asyncio.gather(*(generate(server, max_tokens=LONG) for _ in range(count)))
        await asyncio.sleep(1)
        await server.abort_all_requests()
        outputs = await requests
        await server.resume_generation()
        return outputs, await generate(server)

    outputs, later = run(scenario())
    assert left_waiting == [0]
    assert {output.stop_reason for output in outputs} == {"aborted"}
    assert sum(not output.token_ids for output in outputs) >= 8
    assert later.stop_reason == "completed"


@pytest.mark.parametrize(("params", "has_text"), [({}, False), ({"stop": ["never"]}, True)])
def test_vllm_makes_text_only_to_find_a_stop_string(run, backend, server, monkeypatch, params, has_text):
    if not isinstance(backend, Vllm):
        pytest.skip("the CPU server has no text")
    stream, texts = server.engine.generate, []

    async def noting(**request):
        async for output in stream(**request):
            texts.append(output.outputs[0].text)
            yield output

    monkeypatch.setattr(server.engine, "generate", noting)
    output = run(generate(server, max_tokens=20, **params))
    assert (any(texts), len(output.token_ids), len(output.log_probs)) == (has_text, 20, 20)


def test_our_replicas_actor_has_room_for_all_its_engines_and_for_control(config, monkeypatch):
    monkeypatch.setattr(RolloutReplicaRegistry, "_registry", dict(RolloutReplicaRegistry._registry))
    register_vllm_replica()
    node = copy.deepcopy(config).actor_rollout_ref
    node.rollout.data_parallel_size, node.rollout.max_num_seqs = 8, 256
    replica = RolloutReplicaRegistry.get("vllm")(0, node.rollout, node.model)
    assert replica.max_concurrency > default_max_in_flight(node.rollout, replicas=1) > 8 * 256


def client_of(config, handle, stock=LLMServerClient):
    return reliable_client(stock(config, Handle(GlobalRequestLoadBalancer({"only": handle}))), retries=0)


async def roll_out(client, name, tokens):
    current_rollout.set(RolloutState(name))
    params = {"max_tokens": tokens, "ignore_eos": True, "logprobs": True}
    return await client.generate(name, prompt_ids=PROMPT, sampling_params=params)


@pytest.mark.parametrize("stock", [LLMServerClient, FullyAsyncLLMServerClient])
def test_a_cancelled_group_stops_decoding_within_a_few_tokens(run, config, server, stock):
    """The group is cancelled at the moment that a rollout of 10 tokens, which started with it, ends."""

    async def scenario():
        client = client_of(config, handle := Handle(server), stock)
        group = [asyncio.create_task(roll_out(client, f"cancelled-{number}", LONG)) for number in range(8)]
        other = asyncio.create_task(roll_out(client, "other", 25))
        await roll_out(client, "clock", 10)
        for rollout in group:
            rollout.cancel()
        await asyncio.wait(client.in_flight)
        return [len(output.token_ids) for output in handle.outputs if output.stop_reason == "aborted"], await other

    lengths, other = run(scenario())
    assert len(lengths) == 8
    assert max(lengths) <= 10 + 5
    assert len(other.token_ids) == 25


def test_a_request_that_is_cancelled_before_the_engine_has_it_stops_too(run, config, server):
    async def scenario():
        client = client_of(config, handle := Handle(server))
        await server.abort_all_requests()  # the server now holds new requests in front of its engine
        rollout = asyncio.create_task(roll_out(client, "held", LONG))
        await asyncio.sleep(0.1)
        rollout.cancel()
        await asyncio.sleep(0.1)
        await server.resume_generation()
        await asyncio.wait(client.in_flight)
        return handle.outputs

    (output,) = run(scenario())
    assert len(output.token_ids) <= 10


def test_a_deterministic_run_repeats_and_its_rollouts_differ(run, config, server):
    config = copy.deepcopy(config)
    config.actor_rollout_ref.rollout.full_determinism = True

    async def group():
        client = client_of(config, Handle(server))
        outputs = await asyncio.gather(*(roll_out(client, f"seeded-{number}", 8) for number in range(8)))
        return [tuple(output.token_ids) for output in outputs]

    first = run(group())
    assert len(set(first)) == 8
    assert run(group()) == first
