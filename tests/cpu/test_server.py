"""The rollout server in this process, against plain forward passes of the same model."""

import asyncio
from collections import Counter

import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper
from verl.utils.config import omega_conf_to_dataclass

from support import tiny
from verl_brorl.cpu.server import CpuServer

pytestmark = pytest.mark.costly

PROMPTS = [[1, 2, 3], [4], [5, 6, 7, 8, 9], [1, 2, 3]]


@pytest.fixture(scope="module")
def settings(compose, tmp_path_factory):
    model = tiny.save_model(tmp_path_factory.mktemp("model"))
    flags = (f"actor_rollout_ref.model.path={model}", "actor_rollout_ref.model.external_lib=null")
    node = compose(
        "+recipe=cpu", "data.max_response_length=12", "actor_rollout_ref.rollout.load_format=auto", *flags
    ).actor_rollout_ref
    return omega_conf_to_dataclass(node.rollout), omega_conf_to_dataclass(node.model)


@pytest.fixture
def server(settings):
    return CpuServer(*settings, replica_rank=0)


def generate(server, prompts, **params):
    async def all_of_them():
        calls = (server.generate(prompt, params | {"logprobs": True}, str(n)) for n, prompt in enumerate(prompts))
        return await asyncio.gather(*calls)

    return asyncio.run(all_of_them())


@torch.no_grad()
def logits_of(model, prompt, response):
    return model(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1]


def assert_sampled_from(model, prompts, outputs, *warpers):
    for prompt, output in zip(prompts, outputs, strict=True):
        logits = logits_of(model, prompt, output.token_ids)
        for warper in warpers:
            logits = warper(None, logits)
        expected = logits.log_softmax(-1)[range(len(logits)), output.token_ids]
        assert output.log_probs == pytest.approx(expected.tolist(), abs=1e-4)


def test_log_probabilities_are_those_of_the_warped_distribution_in_one_batch(server):
    passes = []
    server.model.register_forward_hook(lambda module, inputs, output: passes.append(len(output.logits)))
    outputs = generate(server, PROMPTS * 8, temperature=0.7, top_k=9, top_p=0.8)
    warpers = TemperatureLogitsWarper(0.7), TopKLogitsWarper(9), TopPLogitsWarper(0.8)
    assert_sampled_from(tiny.make_model(), PROMPTS * 8, outputs, *warpers)
    assert passes[0] == 3  # distinct prompts
    assert len(passes) <= 12


def test_tokens_are_as_frequent_as_they_are_likely(server):
    counts = Counter(output.token_ids[0] for output in generate(server, [[4]] * 2000, max_tokens=1))
    probabilities = logits_of(tiny.make_model(), [4], [0])[0].softmax(-1)
    assert sum((counts[token] - 2000 * p) ** 2 / (2000 * p) for token, p in enumerate(probabilities)) < 40  # 16 d.f.


def test_greedy_seeds_and_stops(server):
    (greedy,) = generate(server, [[4]], temperature=0)
    assert greedy.token_ids == logits_of(tiny.make_model(), [4], greedy.token_ids).argmax(-1).tolist()
    assert generate(server, [[4]], seed=3)[0].token_ids == generate(server, PROMPTS, seed=3)[1].token_ids
    responses = [output.token_ids for output in generate(server, PROMPTS * 10, stop_token_ids=[5])]
    assert all(not {0, 5} & set(tokens[:-1]) and (tokens[-1] in (0, 5) or len(tokens) == 12) for tokens in responses)
    assert {tokens[-1] for tokens in responses} >= {0, 5}
    assert {len(output.token_ids) for output in generate(server, PROMPTS * 10, ignore_eos=True)} == {12}


def test_it_follows_new_weights(server):
    newer = tiny.make_model(seed=1)
    asyncio.run(server.load_weights(newer.state_dict(), global_steps=5))
    outputs = generate(server, PROMPTS)
    assert_sampled_from(newer, PROMPTS, outputs)
    assert outputs[0].extra_fields["global_steps"] == 5


def test_an_abort_ends_requests_and_holds_new_ones(server):
    async def scenario():
        first = asyncio.create_task(server.generate([4], {}, "first"))
        await asyncio.sleep(0)
        await server.abort_all_requests()
        second = asyncio.create_task(server.generate([4], {}, "second"))
        await asyncio.sleep(0.1)
        assert not second.done()
        await server.resume_generation()
        return (await first).stop_reason, (await second).stop_reason

    assert asyncio.run(scenario()) == ("aborted", "completed")


def test_a_parameter_that_it_lacks_is_refused(server):
    with pytest.raises(ValueError, match="repetition_penalty"):
        generate(server, [[4]], repetition_penalty=1.2)
