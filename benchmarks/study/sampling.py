"""Sampling at temperature 1, in which rollouts with equal prefixes share a model call, and the held-out scores."""

import numpy as np
import torch

from benchmarks.study.task import EOS_ID
from verl_brorl.core import pass_at_k

SAMPLES = 64


@torch.inference_mode()
def sample(model, task, problems, counts, rng):
    """For each problem, its distinct responses, each with how often it came up among that problem's count."""
    prompts = [task.prompt_ids(problem) for problem in problems]
    width = max(map(len, prompts))
    inputs = torch.tensor([(EOS_ID,) * (width - len(prompt)) + prompt for prompt in prompts])
    mask, cache = (inputs != EOS_ID).long(), None
    owners, counts, prefixes = np.arange(len(prompts)), np.array(counts), np.zeros((len(prompts), 0), dtype=int)
    found = [{} for _ in prompts]
    while True:
        positions = (mask.cumsum(-1) - 1).clamp(min=0)[:, -inputs.shape[1] :]
        output = model(inputs, attention_mask=mask, position_ids=positions, past_key_values=cache, logits_to_keep=1)
        branches = rng.multinomial(counts, output.logits[:, -1].double().softmax(-1).numpy())
        parents, tokens = branches.nonzero()
        owners, counts = owners[parents], branches[parents, tokens]
        prefixes = np.column_stack([prefixes[parents], tokens])
        ended = (tokens == EOS_ID) | (prefixes.shape[1] == task.response_limit)
        for owner, response, count in zip(*(each[ended].tolist() for each in (owners, prefixes, counts)), strict=True):
            found[owner][tuple(response)] = count
        if ended.all():
            return found
        owners, counts, prefixes, parents = (each[~ended] for each in (owners, counts, prefixes, parents))
        cache, inputs = output.past_key_values, torch.from_numpy(prefixes[:, -1:])
        cache.reorder_cache(torch.from_numpy(parents))
        mask = torch.nn.functional.pad(mask[parents], (0, 1), value=1)


def count_correct(model, task):
    """For each held-out problem, how many of its samples earn the reward."""
    rng, counts = np.random.default_rng(0), []
    for first in range(0, len(task.held_out), 64):
        problems = task.held_out[first : first + 64]
        for problem, found in zip(problems, sample(model, task, problems, [SAMPLES] * 64, rng), strict=True):
            counts.append(sum(count for response, count in found.items() if task.is_right(problem, response)))
    return counts


def scores(correct):
    """In percent."""
    return {f"pass@{k}": round(100 * np.mean([pass_at_k(SAMPLES, c, k) for c in correct]), 2) for k in (1, SAMPLES)}
