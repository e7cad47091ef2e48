"""From the MODEL argument to something that transformers and vLLM can load."""

import hashlib
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from verl_brorl.errors import UsageError
from verl_brorl.output_files import draft_of

_WEIGHTS = (".safetensors", ".bin", ".pt", ".distcp")
_LATEST = "latest_checkpointed_iteration.txt"


def locate(name: str) -> Path | None:
    """A model's folder, or a checkpoint's actor. Of a run's folder, the latest. None for a name on the hub."""
    path = Path(name).expanduser()
    if not path.is_dir():
        if path.exists() or name.startswith(("/", ".", "~")) or name.count("/") > 1:
            raise UsageError(f"{name} is no folder. MODEL is a model's folder, a verl checkpoint or a name on the hub")
        return None
    if (path / _LATEST).exists():
        path /= f"global_step_{(path / _LATEST).read_text().strip()}"
    return (path / "actor" if (path / "actor").is_dir() else path).resolve()


def identity(folder: Path) -> dict[str, Any]:
    """It changes when the weights do, so that a resume cannot mix two models."""
    files = [file for file in sorted(folder.rglob("*")) if file.suffix in _WEIGHTS]
    if not files:
        raise UsageError(f"{folder} holds no weights. Name a model's folder, or a checkpoint such as global_step_100")
    return {str(file.relative_to(folder)): [file.stat().st_size, int(file.stat().st_mtime)] for file in files}


def tokenizer_folder(folder: Path) -> Path:
    return next((part for part in (folder / "huggingface", folder / "model/huggingface") if part.is_dir()), folder)


def exported(folder: Path, out: Path, trust_remote_code: bool) -> Path:
    """`folder` or a part of it, if that is in transformers' format already. Otherwise an export in `out`."""
    target = out / f"model-{hashlib.sha256(f'{folder} {identity(folder)}'.encode()).hexdigest()[:8]}"
    for part in tokenizer_folder(folder), target:
        if (part / "config.json").exists() and any(file.suffix in _WEIGHTS[:2] for file in part.iterdir()):
            return part
    backend = "fsdp" if any(folder.glob("model_world_size_*")) else "megatron"
    print(f"Exporting {folder} to {target}", file=sys.stderr)
    with draft_of(target) as draft:
        command = [sys.executable, "-m", "verl.model_merger", "merge", "--backend", backend, "--local_dir", str(folder)]
        command += ["--target_dir", str(draft), *["--trust-remote-code"] * trust_remote_code]
        merger = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if merger.returncode:
            raise UsageError(f"verl's merger could not export {folder}:\n{merger.stderr[-1500:]}")
        if (draft / "lora_adapter").exists():
            _merge_adapter(draft, trust_remote_code)
    return target


def load(name: str, dtype: str, trust_remote_code: bool) -> Any:
    """In the class that verl trains, whose weights have other names if the model also has a vision tower."""
    from transformers import AutoConfig, AutoModelForCausalLM
    from verl.utils.model import get_hf_auto_model_class

    config = AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
    auto_class = get_hf_auto_model_class(config) if config.get_text_config() is not config else AutoModelForCausalLM
    return auto_class.from_pretrained(name, dtype=dtype, trust_remote_code=trust_remote_code).eval()


def _merge_adapter(folder: Path, trust_remote_code: bool) -> None:
    """The merger saves the untrained base model, with the adapter beside it."""
    import peft

    base = load(str(folder), "float32", trust_remote_code)
    merged = peft.PeftModel.from_pretrained(base, folder / "lora_adapter").merge_and_unload()
    shutil.rmtree(folder / "lora_adapter")
    for file in folder.glob("model*.safetensors*"):
        file.unlink()
    merged.save_pretrained(folder)
