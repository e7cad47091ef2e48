"""Sequences as trees of tokens, so that the model computes a prompt, and any start that rows share, only once."""

from typing import NamedTuple

import numpy as np
import torch
from transformers import AttentionInterface, AttentionMaskInterface

ATTENTION, _BLOCK = "trees", 96


class Forest(NamedTuple):
    """Each array has a line for each tree, and a column for each of its nodes."""

    ids: np.ndarray
    depths: np.ndarray
    visible: np.ndarray  # for each node, itself and those above it
    paths: dict  # by tree and sequence, the node of each of its tokens


def plant(trees):
    """`trees` has a collection of tuples of tokens for each tree."""
    paths, lines = {}, []
    for number, sequences in enumerate(trees):
        ids, depths, last, path = [], [], (), []
        for sequence in sorted(set(sequences)):
            shared = next((at for at, (a, b) in enumerate(zip(last, sequence, strict=False)) if a != b), len(last))
            path = [*path[:shared], *range(len(ids), len(ids) + len(sequence) - shared)]
            ids += sequence[shared:]
            depths += range(shared, len(sequence))
            paths[number, sequence], last = path, sequence
        lines.append((ids, depths))
    width = max(len(ids) for ids, _ in lines)
    ids, depths = (np.array([each + [0] * (width - len(each)) for each in part]) for part in zip(*lines, strict=True))
    # The nodes stand in depth-first order, so those below one reach up to the next that is no deeper.
    order = np.arange(width)
    ends = (order[:, None] > order) & (depths[:, :, None] <= depths[:, None, :])
    return Forest(ids, depths, (order[:, None] >= order) & ~np.logical_or.accumulate(ends, axis=1), paths)


def _attend(module, query, key, value, mask, blocks=None, **options):
    """In one large tree, each block of nodes reads only the few that any of them sees."""
    attend = AttentionInterface()["sdpa"]
    if blocks is None:
        return attend(module, query, key, value, mask, **options)
    outputs = [
        attend(module, queries, key.index_select(2, columns), value.index_select(2, columns), visible, **options)[0]
        for queries, (visible, columns) in zip(query.split(_BLOCK, 2), blocks, strict=True)
    ]
    return torch.cat(outputs, 1), None


AttentionInterface.register(ATTENTION, _attend)
AttentionMaskInterface.register(ATTENTION, AttentionMaskInterface()["sdpa"])


def hidden_states(model, ids, depths, visible, cache=None):
    mask = torch.zeros(visible.shape, dtype=model.dtype).masked_fill_(torch.from_numpy(~visible), -torch.inf)[:, None]
    inputs = {"position_ids": torch.from_numpy(depths), "past_key_values": cache, "use_cache": cache is not None}
    if len(ids) == 1 and ids.shape[1] > 2 * _BLOCK:
        seen = [(part, part[0, 0].isfinite().any(0).nonzero()[:, 0]) for part in mask.split(_BLOCK, 2)]
        inputs["blocks"] = [(part[..., columns], columns) for part, columns in seen]
    return model.model(torch.from_numpy(ids), attention_mask=mask, **inputs).last_hidden_state


class Responses:
    """The response tokens of some rows, in one line. A row is its tree's key, its context and its response."""

    def __init__(self, rows):
        trees = {}
        for key, context, response in rows:
            trees.setdefault(key, []).append(context + response[:-1])
        self._forest, numbers = plant(trees.values()), {key: number for number, key in enumerate(trees)}
        width, paths = self._forest.ids.shape[1], self._forest.paths
        before = [
            numbers[key] * width + node
            for key, context, response in rows
            for node in paths[numbers[key], context + response[:-1]][len(context) - 1 :]
        ]
        self._nodes, self._node_of_token = map(torch.from_numpy, np.unique(before, return_inverse=True))
        self._tokens = torch.tensor([token for _, _, response in rows for token in response])
        self._lengths = torch.tensor([len(response) for _, _, response in rows])

    def spread(self, values):
        """From one for each row to one for each token."""
        return torch.tensor(values).repeat_interleave(self._lengths)

    def log_probs(self, model, with_entropy=False):
        hidden = hidden_states(model, *self._forest[:3]).flatten(0, 1)[self._nodes]
        distributions = model.lm_head(hidden).log_softmax(-1, dtype=torch.float32)
        entropy = -(distributions.exp() * distributions).sum(-1)[self._node_of_token] if with_entropy else None
        return distributions[self._node_of_token, self._tokens], entropy
