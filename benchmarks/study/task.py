"""What the study's two tasks share: a tiny Llama that reads one character a token, and supervised training."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import NamedTuple

import pandas as pd
import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from benchmarks.study.reward import compute_score

EOS, EOS_ID = "<eos>", 0
TEMPLATE = "{% for m in messages %}{{ m['content'] }}{{ eos_token if m['role'] == 'assistant' else '=' }}{% endfor %}"
POOL = 2048
PRETRAINING_STEPS, PRETRAINING_RATE = 1200, 3e-3


class Problem(NamedTuple):
    prompt: str
    gold: str
    trace: str


@dataclass(frozen=True, eq=False)
class Task:
    name: str
    characters: str
    prompt_limit: int
    response_limit: int
    held_out: list[Problem]
    draw: Callable[[random.Random], Problem]
    draw_for_pretraining: Callable[[random.Random], Problem]
    pretraining_batch: int

    def problems(self, seed, draw=None):
        """An endless stream of new problems, none of them held out."""
        rng, excluded = random.Random(seed), {problem.prompt for problem in self.held_out}
        drawn = ((draw or self.draw)(rng) for _ in count())
        return (problem for problem in drawn if problem.prompt not in excluded)

    def passes(self, seed):
        """Endless passes over the seed's pool of problems, each in a new order."""
        stream, rng = self.problems(seed), random.Random(seed)
        pool = [next(stream) for _ in range(POOL)]
        while True:
            yield from rng.sample(pool, POOL)

    def prompt_ids(self, problem):
        return self._ids(f"{problem.prompt}=")

    def trace_ids(self, problem):
        return (*self._ids(problem.trace), EOS_ID)

    def _ids(self, text):
        return tuple(self.characters.index(character) + 1 for character in text)

    def is_right(self, problem, response):
        text = "".join(self.characters[token - 1] for token in response if token != EOS_ID)
        return compute_score(self.name, text, problem.gold)["acc"] == 1

    @cached_property
    def tokenizer(self):
        vocabulary = {token: number for number, token in enumerate([EOS, *self.characters])}
        backend = Tokenizer(models.WordLevel(vocabulary, self.characters[-1]))
        backend.pre_tokenizer = pre_tokenizers.Split(Regex("[\\s\\S]"), "isolated")
        backend.decoder = decoders.Fuse()
        return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=EOS, pad_token=EOS, chat_template=TEMPLATE)

    def train_supervised(self, model, problems, steps, batch_size, rate):
        """On the next traces of the stream, with a rate that decays to 0."""
        optimizer = torch.optim.AdamW(model.parameters(), rate, fused=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        for _ in range(steps):
            batch = [next(problems) for _ in range(batch_size)]
            ids, is_trace = joined([(self.prompt_ids(problem), self.trace_ids(problem)) for problem in batch])
            model(ids, labels=ids.masked_fill(~is_trace, -100), use_cache=False).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()

    def pretrain(self, folder):
        torch.manual_seed(0)
        config = LlamaConfig(
            vocab_size=len(self.characters) + 1,
            hidden_size=64,
            intermediate_size=192,
            num_hidden_layers=2,
            num_attention_heads=4,
            max_position_embeddings=64,
            bos_token_id=None,
            eos_token_id=EOS_ID,
        )
        model, problems = LlamaForCausalLM(config), self.problems("pre-training", self.draw_for_pretraining)
        self.train_supervised(model, problems, PRETRAINING_STEPS, self.pretraining_batch, PRETRAINING_RATE)
        self.tokenizer.save_pretrained(folder)
        model.save_pretrained(folder)

    def save_problems(self, path, problems):
        records = [
            {
                "prompt": [{"role": "user", "content": problem.prompt}],
                "data_source": self.name,
                "reward_model": {"style": "rule", "ground_truth": problem.gold},
                "extra_info": {"index": index},
                "target": problem.trace,
            }
            for index, problem in enumerate(problems)
        ]
        pd.DataFrame(records).to_parquet(path)


def joined(pairs):
    """Each prompt with its response, padded on the right, and the mask of the responses."""
    starts, ends = torch.tensor([(len(prompt), len(prompt) + len(response)) for prompt, response in pairs]).T[..., None]
    width = int(ends.max())
    ids = torch.tensor([(*prompt, *response, *[EOS_ID] * width)[:width] for prompt, response in pairs])
    return ids, (torch.arange(width) >= starts) & (torch.arange(width) < ends)


def load_model(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
