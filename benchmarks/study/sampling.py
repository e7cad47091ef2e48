"""Sampling at temperature 1, in which rollouts with equal starts share a model call, and the held-out scores."""

from statistics import fmean

import numpy as np
import torch
from transformers import DynamicCache

from benchmarks.study.trees import hidden_states, plant
from verl_brorl.core import pass_at_k

_ROLLOUTS_A_TREE = 192  # a token attends to all of its tree


def sample(model, task, prompts, counts, rng, limits=None):
    """For each prompt, its distinct responses, each with how often it came up among that prompt's count."""
    limits, counts = np.array(limits or [task.response_limit] * len(prompts)), np.array(counts)
    if not task.shares_trees:
        return _sample(model, task, prompts, np.arange(len(prompts)), counts, limits, rng)
    order, found = np.array(sorted(range(len(prompts)), key=prompts.__getitem__)), {}
    batches = (counts[order].cumsum() - 1) // _ROLLOUTS_A_TREE
    with task.precision():
        for part in (order[batches == batch] for batch in np.unique(batches)):
            chosen, one_tree = [prompts[index] for index in part], np.zeros_like(part)
            found |= zip(part, _sample(model, task, chosen, one_tree, counts[part], limits[part], rng), strict=True)
    return [found[index] for index in range(len(prompts))]


@torch.no_grad()
def _sample(model, task, prompts, tree_of, counts, limits, rng):
    """Each pass adds a level to the trees. A branch is a distinct start of a response, with its count."""
    trees = [[] for _ in range(tree_of[-1] + 1)]
    for tree, prompt in zip(tree_of, prompts, strict=True):
        trees[tree].append(prompt)
    ids, depths, visible, paths = plant(trees)
    places = np.array([paths[key][-1] for key in zip(tree_of.tolist(), prompts, strict=True)])
    owners, starts = np.arange(len(prompts)), np.zeros((len(prompts), 0), dtype=int)
    cache, found = DynamicCache(), [{} for _ in prompts]
    while True:
        logits = model.lm_head(hidden_states(model, ids, depths, visible, cache)[tree_of[owners], places])
        branches = rng.multinomial(counts, logits.double().softmax(-1).numpy())
        parents, tokens = branches.nonzero()
        owners, counts = owners[parents], branches[parents, tokens]
        starts = np.column_stack([starts[parents], tokens])
        ended = (tokens == task.stop_id) | (starts.shape[1] == limits[owners])
        for owner, response, count in zip(*(each[ended].tolist() for each in (owners, starts, counts)), strict=True):
            found[owner][tuple(response)] = count
        if ended.all():
            return found
        owners, counts, starts, parents = (each[~ended] for each in (owners, counts, starts, parents))
        lines = tree_of[owners]
        above, depth = visible[lines, places[parents]], depths[lines, places[parents]] + 1
        places = np.arange(len(lines)) - lines.searchsorted(lines)
        shape = len(trees), places.max() + 1
        ids, depths, earlier = np.zeros(shape, int), np.zeros(shape, int), np.zeros((*shape, above.shape[1]), bool)
        ids[lines, places], depths[lines, places], earlier[lines, places] = starts[:, -1], depth, above
        visible = np.concatenate([earlier, np.broadcast_to(np.eye(shape[1], dtype=bool), (*shape, shape[1]))], axis=2)


def count_correct(model, task, problems=None):
    """For each held-out problem, how many of its samples are right."""
    rng, counts, problems = np.random.default_rng(0), [], problems or task.held_out
    for first in range(0, len(problems), 64):
        part = problems[first : first + 64]
        responses = sample(model, task, list(map(task.prompt_ids, part)), [task.samples] * len(part), rng)
        for problem, found in zip(part, responses, strict=True):
            counts.append(sum(count for response, count in found.items() if task.is_right(problem, response)))
    return counts


def scores(correct, task):
    """pass@1, and pass@k for all of the task's samples, in percent."""
    return [round(100 * fmean(pass_at_k(task.samples, c, k) for c in correct), 2) for k in (1, task.samples)]
