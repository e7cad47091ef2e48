"""A tiny model and data set. One token is one character, so a rollout's text gives back its tokens."""

import pandas as pd
import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

EOS = "<eos>"
CHARACTERS = "0123456789+=?:# "
TEMPLATE = "{% for m in messages %}{{ m['content'] }}{{ eos_token if m['role'] == 'assistant' else '?' }}{% endfor %}"


def make_tokenizer(characters=CHARACTERS):
    vocabulary = {token: number for number, token in enumerate([EOS, *characters])}
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token=" "))
    backend.pre_tokenizer = pre_tokenizers.Split(Regex("[\\s\\S]"), "isolated")
    backend.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=EOS, pad_token=EOS, chat_template=TEMPLATE)


def make_model(seed=0, hidden_size=32, layers=2, characters=CHARACTERS, positions=256):
    torch.manual_seed(seed)
    config = LlamaConfig(
        vocab_size=len(characters) + 1,
        hidden_size=hidden_size,
        intermediate_size=64,
        num_hidden_layers=layers,
        num_attention_heads=2,
        max_position_embeddings=positions,
        initializer_range=0.1,
        bos_token_id=None,
        eos_token_id=0,
        pad_token_id=None,
    )
    return LlamaForCausalLM(config).eval()


def save_model(folder, **sizes):
    make_model(**sizes).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def problem(number, source="sums", **columns):
    """The prompt `{number}+1`. tests/support/reward.py accepts any response that holds the sum's last digit."""
    gold = str((number + 1) % 10)
    return {
        "prompt": [{"role": "user", "content": f"{number}+1"}],
        "data_source": source,
        "reward_model": {"ground_truth": gold, "style": "rule"},
        "extra_info": {"index": number},
        "target": f"#### {gold}",
    } | columns


def save_rows(path, rows):
    pd.DataFrame(rows).to_parquet(path)
    return path


def save_inputs(folder, **sizes):
    """What a `Launcher` trains on."""
    save_model(folder / "model", **sizes)
    save_rows(folder / "train.parquet", [problem(number) for number in range(400)])
    # Two sources, and the first repeats its prompts, as validation files do.
    validation = [problem(number % 3, "repeated") for number in range(6)]
    save_rows(folder / "val.parquet", validation + [problem(number, "single") for number in range(3, 8)])
    return folder
