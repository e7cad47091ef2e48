"""A twin: a model of a few small random layers, with a real model's architecture, vocabulary and tokenizer."""

import shutil
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from transformers import PretrainedConfig
from verl.utils.model import get_hf_auto_model_class

from verl_brorl.errors import UsageError
from verl_brorl.rehearsal.twin_config import shrunk

_MOST_PARAMETERS = 20_000_000  # apart from the embedding and the head
# What tokenizers, processors and remote code are made of. They are copied, since saving them anew can change them.
_COPIED = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.py")
_OF_THE_WEIGHTS = ("config.json", "*.index.json", "adapter_config.json", "*quant*config.json")


def save_twin(config: PretrainedConfig, source: str, folder: Path, trust_remote_code: bool = False) -> int:
    """Returns the twin's number of parameters. `source` is the folder or hub name of the tokenizer."""
    try:
        small = type(config).from_dict(shrunk(config.to_dict()))
        with torch.device("meta"):
            _require_small(_build(small, trust_remote_code))
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            model = _build(small, trust_remote_code)
    except Exception as error:  # each architecture checks its config in its own way
        cause = " ".join(str(error).split())[:300] or type(error).__name__
        raise UsageError(f"cannot build a small twin of this {config.model_type} model: {cause}") from error
    model.save_pretrained(folder)
    (folder / "generation_config.json").unlink(missing_ok=True)  # the real model may have none
    _copy_all_but_weights(source, folder)
    return model.num_parameters()


def _build(config: PretrainedConfig, trust_remote_code: bool) -> Any:
    auto_class = get_hf_auto_model_class(config)
    return auto_class.from_config(
        config, dtype=torch.float32, attn_implementation="eager", trust_remote_code=trust_remote_code
    )


def _require_small(model: Any) -> None:
    vocabularies = [size for key, size in model.config.get_text_config().to_dict().items() if "vocab_size" in key]
    sizes = {name: p.numel() for name, p in model.named_parameters() if not any(n in vocabularies for n in p.shape)}
    if (total := sum(sizes.values())) > _MOST_PARAMETERS:
        raise ValueError(f"its layers still have {total:,} parameters, the most in {max(sizes, key=sizes.__getitem__)}")


def _copy_all_but_weights(source: str, folder: Path) -> None:
    origin = Path(source).expanduser()
    if not origin.is_dir():
        try:
            origin = Path(snapshot_download(source, allow_patterns=list(_COPIED), ignore_patterns=["*.index.json"]))
        except Exception as error:  # the hub raises its own kinds
            raise UsageError(f"cannot read the tokenizer of {source}: {str(error).splitlines()[0]}") from error
    for pattern in (*_COPIED, "additional_chat_templates/*.jinja"):
        for path in origin.glob(pattern):
            if not any(fnmatch(path.name, name) for name in _OF_THE_WEIGHTS):
                target = folder / path.relative_to(origin)
                target.parent.mkdir(exist_ok=True)
                shutil.copyfile(path, target)
