"""The study's task and model: a tiny Llama multiplies a number by one digit, a column at a time."""

import random
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from benchmarks.study.reward import compute_score
from verl_brorl.cpu.decoding import Request, decode

EOS = "<eos>"
TEMPLATE = "{% for m in messages %}{{ m['content'] }}{{ eos_token if m['role'] == 'assistant' else '=' }}{% endfor %}"
PRETRAINING_LENGTHS = {3: 81, 4: 27, 5: 9, 6: 3, 7: 1}
LENGTHS = (4, 5, 6, 7)
PROMPT_LIMIT, RESPONSE_LIMIT = 10, 22
HELD_OUT_PER_LENGTH, SAMPLES = 64, 64
SUPERVISED_BATCH = 32


class Problem(NamedTuple):
    number: int
    digit: int

    @property
    def prompt(self):
        return f"{self.number}*{self.digit}"

    @property
    def gold(self):
        return str(self.number * self.digit)

    @property
    def trace(self):
        """For each column from the right, its figure, carry and digit: 4821*7 gives 107 214 857 433, for 33747."""
        columns, carry = [], 0
        for figure in reversed(str(self.number)):
            total = int(figure) * self.digit + carry
            columns.append(f"{figure}{total:02}")
            carry = total // 10
        return "".join(columns)


def _draw(rng, length):
    return Problem(rng.randrange(10 ** (length - 1), 10**length), rng.randrange(2, 10))


_held_out_rng = random.Random("held out")
HELD_OUT = [_draw(_held_out_rng, length) for length in LENGTHS for _ in range(HELD_OUT_PER_LENGTH)]


def problems(count, seed, weights=None):
    """None of them is held out. A longer list starts with the shorter one."""
    rng, excluded, drawn = random.Random(seed), set(HELD_OUT), []
    weights = weights or dict.fromkeys(LENGTHS, 1)
    while len(drawn) < count:
        problem = _draw(rng, rng.choices(list(weights), list(weights.values()))[0])
        if problem not in excluded:
            drawn.append(problem)
    return drawn


def save_problems(path, rows):
    records = [
        {
            "prompt": [{"role": "user", "content": problem.prompt}],
            "data_source": "products",
            "reward_model": {"style": "rule", "ground_truth": problem.gold},
            "extra_info": {"index": index},
            "target": problem.trace,
        }
        for index, problem in enumerate(rows)
    ]
    pd.DataFrame(records).to_parquet(path)


def _tokenizer():
    backend = Tokenizer(models.WordLevel({token: i for i, token in enumerate([EOS, *"0123456789*=_"])}, "_"))
    backend.pre_tokenizer = pre_tokenizers.Split(Regex("[\\s\\S]"), "isolated")
    backend.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=EOS, pad_token=EOS, chat_template=TEMPLATE)


TOKENIZER = _tokenizer()


def train_supervised(model, rows, rate):
    """One pass over the traces, with a rate that decays to 0."""
    optimizer = torch.optim.AdamW(model.parameters(), rate)
    starts = range(0, len(rows), SUPERVISED_BATCH)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(starts))
    for start in starts:
        batch = rows[start : start + SUPERVISED_BATCH]
        inputs = TOKENIZER([f"{row.prompt}={row.trace}{EOS}" for row in batch], padding=True, return_tensors="pt")
        ids, prompt_lengths = inputs["input_ids"], torch.tensor([[len(row.prompt) + 1] for row in batch])
        is_trace = inputs["attention_mask"].bool() & (torch.arange(ids.shape[1]) >= prompt_lengths)
        model(ids, labels=ids.masked_fill(~is_trace, -100)).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return model


def pretrained(steps=1200):
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=len(TOKENIZER),
        hidden_size=64,
        intermediate_size=192,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=64,
        bos_token_id=None,
        eos_token_id=TOKENIZER.eos_token_id,
    )
    rows = problems(steps * SUPERVISED_BATCH, "pre-training", PRETRAINING_LENGTHS)
    return train_supervised(LlamaForCausalLM(config), rows, 3e-3)


def save_model(model, folder):
    model.save_pretrained(folder)
    TOKENIZER.save_pretrained(folder)


def load_model(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def count_correct(model):
    """For each held-out problem, how many of its samples at temperature 1 earn the reward."""
    rng, stop, counts = np.random.default_rng(0), frozenset([TOKENIZER.eos_token_id]), []
    for first in range(0, len(HELD_OUT), 16):
        batch = HELD_OUT[first : first + 16]
        prompts = [tuple(TOKENIZER.encode(f"{problem.prompt}=")) for problem in batch]
        groups = [[Request(prompt, RESPONSE_LIMIT, rng, stop) for _ in range(SAMPLES)] for prompt in prompts]
        list(decode(model.eval(), [request for group in groups for request in group]))
        for problem, group in zip(batch, groups, strict=True):
            texts = TOKENIZER.batch_decode([request.tokens for request in group], skip_special_tokens=True)
            counts.append(int(sum(compute_score("products", text, problem.gold)["acc"] for text in texts)))
    return counts
