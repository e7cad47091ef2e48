"""Rows as text, for verl's dumps and tables of generations."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from verl_brorl.rows import Row
from verl_brorl.training import store


class Transcript(NamedTuple):
    prompt: str
    response: str
    ground_truth: Any


def transcripts(rows: Sequence[Row], partition: str, tokenizer: Any) -> list[Transcript]:
    found = {}
    for chunk in store.chunks(rows):
        data = store.fetch(chunk, "prompts", "responses", "reward_model", partition=partition)
        prompts, responses = (
            [tokenizer.decode(ids, skip_special_tokens=True) for ids in store.unpack(data[name])]
            for name in ("prompts", "responses")
        )
        golds = [item.get("ground_truth") for item in data["reward_model"]] if "reward_model" in data else None
        for index, row in enumerate(chunk):
            # Interned, since a group's rows share their prompt.
            found[row.key] = Transcript(sys.intern(prompts[index]), responses[index], golds and golds[index])
    return [found[row.key] for row in rows]
