import json

import pyarrow.parquet as pq
import pytest

from verl_brorl.files.reading import ReadOptions
from verl_brorl.prepare.options import ConvertOptions
from verl_brorl.prepare.pipeline import Outputs, prepare


@pytest.fixture
def save(tmp_path):
    """Saves bytes or text as they are, and a list of rows as JSON Lines."""

    def save(content, name="source.jsonl"):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return str(tmp_path / name)

    return save


@pytest.fixture
def convert(tmp_path):
    """Runs `prepare`, and returns the written rows and the summary."""

    def convert(source, columns=None, reading=None, **options):
        out = tmp_path / "out.parquet"
        summary = prepare(source, Outputs(out), columns or {}, reading or ReadOptions(), ConvertOptions(**options))
        return pq.read_table(out).to_pylist(), summary

    return convert


@pytest.fixture
def tiny_model(tmp_path):
    """A folder with a tokenizer of one token a byte, and a chat template."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|end|>", pad_token="<|end|>")
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}:{{ m.content }}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}assistant:{{ opening }}{% endif %}"
    )
    tokenizer.save_pretrained(tmp_path / "model")
    return str(tmp_path / "model")
