"""What the study's tasks share, and the tiny Llama of three of them, which reads one character a token."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import count, islice
from typing import NamedTuple

import pandas as pd
import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from benchmarks.study.reward import compute_score
from benchmarks.study.trees import ATTENTION, Responses

EOS = "<eos>"
TEMPLATE = "{% for m in messages %}{{ m['content'] }}{{ eos_token if m['role'] == 'assistant' else '=' }}{% endfor %}"


class Problem(NamedTuple):
    prompt: str
    gold: str
    trace: str


class Task:
    """A subclass has a `name`, its `held_out` problems, a `tokenizer`, and the methods that read those."""

    pool = 2048  # problems a seed
    samples = 64  # of a held-out problem
    mini_batches = 4
    batch_scale = 1.0  # of an arm's prompts a step
    shares_trees = False  # different prompts are computed in one tree, which pays where attention is cheap
    mixes_precision = False  # the model computes in bf16 from fp32 weights, as verl's does on a GPU
    stop_id = 0

    @property
    def first_model(self):
        """The name of its folder."""
        return self.name

    def precision(self):
        """Autocast keeps its copies of the weights, so no such context may outlast an update."""
        return torch.autocast("cpu", torch.bfloat16, enabled=self.mixes_precision)

    def passes(self, seed):
        """Endless passes over the seed's pool of problems, each in a new order."""
        pool, rng = list(islice(self.problems(seed), self.pool)), random.Random(seed)
        while True:
            yield from rng.sample(pool, self.pool)

    def is_right(self, problem, response):
        return self.reward(problem, response)["acc"] == 1

    def responses(self, rows):
        """From each row's prompt, prefix and own tokens."""
        return Responses([(self.shares_trees or prompt, prompt + prefix, own) for prompt, prefix, own in rows])

    def train_supervised(self, model, problems, steps, batch_size, rate, decays=True):
        """On the next traces of the stream. A rate that decays ends at 0."""
        optimizer = torch.optim.AdamW(model.parameters(), rate, fused=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps, eta_min=0 if decays else rate)
        for _ in range(steps):
            rows = [(self.prompt_ids(each), (), self.trace_ids(each)) for each in islice(problems, batch_size)]
            (-self.responses(rows).log_probs(model)[0].mean()).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()


@dataclass(frozen=True, eq=False)
class TinyTask(Task):
    name: str
    characters: str
    prompt_limit: int
    response_limit: int
    held_out: list[Problem]
    draw: Callable[[random.Random], Problem]
    draw_for_pretraining: Callable[[random.Random], Problem]
    pretraining_batch: int
    pretraining_steps: int = 1200
    pretraining_rate: float = 3e-3
    starts_plainly: bool = False  # from torch's own first weights, which are larger than Llama's, at a constant rate
    layers: int = 2
    feed_forward: int = 192
    samples: int = Task.samples
    mini_batches: int = Task.mini_batches

    def problems(self, seed, draw=None):
        """An endless stream of new problems, none of them held out."""
        rng, excluded = random.Random(seed), {problem.prompt for problem in self.held_out}
        drawn = ((draw or self.draw)(rng) for _ in count())
        return (problem for problem in drawn if problem.prompt not in excluded)

    def prompt_ids(self, problem):
        return self._ids(f"{problem.prompt}=")

    def trace_ids(self, problem):
        return (*self._ids(problem.trace), self.stop_id)

    def _ids(self, text):
        return tuple(self.characters.index(character) + 1 for character in text)

    def reward(self, problem, response):
        text = "".join(self.characters[token - 1] for token in response if token != self.stop_id)
        return compute_score(self.name, text, problem.gold)

    @cached_property
    def tokenizer(self):
        vocabulary = {token: number for number, token in enumerate([EOS, *self.characters])}
        backend = Tokenizer(models.WordLevel(vocabulary, self.characters[-1]))
        backend.pre_tokenizer = pre_tokenizers.Split(Regex("[\\s\\S]"), "isolated")
        backend.decoder = decoders.Fuse()
        return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=EOS, pad_token=EOS, chat_template=TEMPLATE)

    def pretrain(self, folder):
        torch.manual_seed(0)
        config = LlamaConfig(
            vocab_size=len(self.characters) + 1,
            hidden_size=64,
            intermediate_size=self.feed_forward,
            num_hidden_layers=self.layers,
            num_attention_heads=4,
            max_position_embeddings=64,
            bos_token_id=None,
            eos_token_id=self.stop_id,
        )
        model, problems = LlamaForCausalLM(config), self.problems("pre-training", self.draw_for_pretraining)
        for module in model.modules():
            if self.starts_plainly and isinstance(module, torch.nn.Linear | torch.nn.Embedding):
                module.reset_parameters()
        schedule = self.pretraining_steps, self.pretraining_batch, self.pretraining_rate
        self.train_supervised(model, problems, *schedule, decays=not self.starts_plainly)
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


def load_model(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation=ATTENTION)
