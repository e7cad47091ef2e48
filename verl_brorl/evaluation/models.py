"""From the MODEL argument to whole weights that transformers and vLLM can load."""

import hashlib
import json
import subprocess
import sys
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from verl_brorl.errors import UsageError
from verl_brorl.files.writing import draft_of

_WEIGHTS = (".safetensors", ".bin", ".pt", ".distcp")
_LATEST = "latest_checkpointed_iteration.txt"
_ADAPTER_CONFIG, _LORA_META = "adapter_config.json", "lora_train_meta.json"
_ADAPTER_FOLDERS = ("", "lora_adapter", "adapter")  # as PEFT, verl's merger and Megatron's bridge save one


def locate(name: str) -> Path | None:
    """A model's folder, or a checkpoint's actor. Of a run's folder, the latest. None for a whole model on the hub."""
    path = Path(name).expanduser()
    if not path.is_dir():
        if path.exists() or name.startswith(("/", ".", "~")) or name.count("/") > 1:
            raise UsageError(f"{name} is no folder. MODEL is a model's folder, a verl checkpoint or a name on the hub")
        return _download_if_adapted(name)
    if (path / _LATEST).exists():
        path /= f"global_step_{(path / _LATEST).read_text().strip()}"
    path = (path / "actor" if (path / "actor").is_dir() else path).resolve()
    return path.parent if path.name == "huggingface" and (path.parent / _LORA_META).exists() else path


def _download_if_adapted(name: str) -> Path | None:
    import huggingface_hub as hub
    from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, HFValidationError

    for part in _ADAPTER_FOLDERS:
        with suppress(EntryNotFoundError, HfHubHTTPError, HFValidationError):  # loading the model names a bad name
            hub.hf_hub_download(name, _ADAPTER_CONFIG, subfolder=part)
            break
    else:
        return None
    return Path(hub.snapshot_download(name))


def identity(folder: Path) -> dict[str, Any]:
    """It changes when the weights do, so that a resume cannot mix two models."""
    files = [file for file in sorted(folder.rglob("*")) if file.suffix in _WEIGHTS]
    if not files:
        raise UsageError(f"{folder} holds no weights. Name a model's folder, or a checkpoint such as global_step_100")
    return {str(file.relative_to(folder)): [file.stat().st_size, int(file.stat().st_mtime)] for file in files}


@dataclass(frozen=True)
class Weights:
    """A folder with a model, a checkpoint or an adapter. `base` is the model for an adapter that comes alone."""

    folder: Path
    base: str | None = None

    @classmethod
    def of(cls, folder: Path, base: str | None) -> "Weights":
        weights = cls(folder, base)
        adapter, is_whole = weights._adapter, _is_whole(weights._described)
        if base and (is_whole or not (adapter or weights._trained_with_lora)):
            raise UsageError(f"--base-model is for a LoRA adapter that comes alone, and {folder} is none. Leave it out")
        if adapter and not (is_whole or base):
            named = json.loads((adapter / _ADAPTER_CONFIG).read_bytes()).get("base_model_name_or_path")
            if not (base := str(folder.parent) if _is_whole(folder.parent) and not named else named):
                raise _needs_base(folder)
        return cls(folder, base and str(locate(base) or base))

    @property
    def _described(self) -> Path:
        """The part with the config and the tokenizer."""
        parts = (self.folder / "huggingface", self.folder / "model/huggingface")
        return next((part for part in parts if part.is_dir()), self.folder)

    @property
    def _adapter(self) -> Path | None:
        folders = (self._described / part for part in _ADAPTER_FOLDERS)
        return next((folder for folder in folders if (folder / _ADAPTER_CONFIG).exists()), None)

    @property
    def _trained_with_lora(self) -> bool:
        return (self.folder / _LORA_META).exists()

    @property
    def tokenizer(self) -> str:
        has_own = (self._described / "tokenizer_config.json").exists()
        return str(self._described) if has_own or not self.base else self.base

    def settings(self) -> dict[str, Any]:
        """`adapter` also tells such a folder from one that an earlier release sampled without the adapter."""
        settings = {"model": str(self.folder), "weights": identity(self.folder)}
        if self.base or self._adapter or (self._trained_with_lora and _is_whole(self._described)):
            base = Path(self.base) if self.base and Path(self.base).is_dir() else None
            return settings | {"adapter": {"base": self.base, "weights": base and identity(base)}}
        return settings

    def whole(self, out: Path, trust_remote_code: bool) -> Path:
        """The folder or a part of it, if that is a whole model already. Otherwise an export in `out`."""
        has_lora = bool(self._adapter) or self._trained_with_lora
        if _is_whole(self._described) and not has_lora:
            return self._described
        target = out / f"model-{hashlib.sha256(json.dumps(self.settings()).encode()).hexdigest()[:8]}"
        if not _is_whole(target):
            print(f"Exporting {self.folder} to {target}", file=sys.stderr)
            with draft_of(target) as draft:
                (self._export_with_lora if has_lora else self._export)(draft, trust_remote_code)
        return target

    def _export(self, target: Path, trust_remote_code: bool) -> None:
        backend = "fsdp" if any(self.folder.glob("model_world_size_*")) else "megatron"
        command = [sys.executable, "-m", "verl.model_merger", "merge", "--backend", backend]
        command += ["--local_dir", str(self.folder), "--target_dir", str(target)]
        command += ["--trust-remote-code"] * trust_remote_code
        merger = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if merger.returncode:
            raise UsageError(f"verl's merger could not export {self.folder}:\n{merger.stderr[-1500:]}")
        if (target / "lora_adapter").exists():
            raise UsageError(f"{self.folder} has a LoRA adapter but no {_LORA_META}, so its alpha is unknown")

    def _export_with_lora(self, target: Path, trust_remote_code: bool) -> None:
        from verl.utils.tokenizer import hf_processor, hf_tokenizer

        with TemporaryDirectory(dir=target.parent) as parts:
            if adapter := self._adapter:
                base = self.base or str(self._described)
            else:
                base, adapter = self._split_checkpoint(parts, trust_remote_code), Path(parts, "lora_adapter")
            merged = _merged(load(base, "float32", trust_remote_code), adapter)
        merged.save_pretrained(target)
        for read in hf_processor, hf_tokenizer:
            if found := read(self.tokenizer, trust_remote_code=trust_remote_code):
                found.save_pretrained(target)

    def _split_checkpoint(self, target: str, trust_remote_code: bool) -> str:
        """Has verl's merger save the adapter, and the base model if the checkpoint holds it. Returns the base."""
        from safetensors.torch import load_file
        from verl.model_merger.base_model_merger import ModelMergerConfig
        from verl.model_merger.fsdp_model_merger import FSDPModelMerger

        folder, base = self.folder, self.base

        class Merger(FSDPModelMerger):
            def save_hf_model_and_tokenizer(self, state_dict: dict[str, Any]) -> None:
                if base:
                    self.save_lora_adapter(state_dict)
                elif all("lora_" in name for name in state_dict):  # save_lora_only
                    raise _needs_base(folder)
                else:
                    super().save_hf_model_and_tokenizer(state_dict)

        places = {"local_dir": str(folder), "target_dir": target, "hf_model_config_path": str(self._described)}
        merger = Merger(ModelMergerConfig("merge", "fsdp", trust_remote_code=trust_remote_code, **places))
        with redirect_stdout(sys.stderr):
            if files := list(self._described.glob("*.safetensors")):  # hf_model, under the names that PEFT gave
                merger.save_hf_model_and_tokenizer({k: v for file in files for k, v in load_file(file).items()})
            else:
                merger.merge_and_save()
        return base or target


def _is_whole(folder: Path) -> bool:
    files = (file for file in folder.glob("*") if not file.name.startswith(("adapter_", "training_args")))
    return (folder / "config.json").exists() and any(file.suffix in _WEIGHTS[:2] for file in files)


def _needs_base(folder: Path) -> UsageError:
    return UsageError(f"{folder} holds only a LoRA adapter. Name the model that it was trained from with --base-model")


def load(name: str, dtype: str, trust_remote_code: bool, **options: Any) -> Any:
    """In the class that verl trains, whose weights have other names if the model also has a vision tower."""
    from transformers import AutoConfig, AutoModelForCausalLM
    from verl.utils.model import get_hf_auto_model_class

    config = AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
    auto_class = get_hf_auto_model_class(config) if config.get_text_config() is not config else AutoModelForCausalLM
    # Sizes that do not fit are refused below, in better words.
    options |= {"output_loading_info": True, "ignore_mismatched_sizes": True, "trust_remote_code": trust_remote_code}
    model, report = auto_class.from_pretrained(name, dtype=dtype, **options)
    lacking = [*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]
    if lacking := sorted(lacking + [key for key in report["unexpected_keys"] if "lora_" in key]):
        raise UsageError(
            f"{len(lacking):,} weights of {name} are missing or do not fit its config, such as {lacking[0]}. They "
            "would be random. Name a whole model, or the checkpoint from which this one was exported"
        )
    return model.eval()


def require_whole(name: str, trust_remote_code: bool) -> None:
    """For vLLM, which leaves the missing weights of a linear layer uninitialised. It holds none in memory."""
    from transformers import PretrainedConfig

    try:
        if "quantization_config" not in PretrainedConfig.get_config_dict(name)[0]:
            load(name, "auto", trust_remote_code, device_map="meta")
    except UsageError:
        raise
    except Exception as error:  # vLLM reads formats and architectures that transformers does not
        print(f"Whether {name} has all its weights could not be checked: {str(error)[:200]!r}", file=sys.stderr)


def _merged(base: Any, adapter: Path) -> Any:
    import peft

    config = peft.PeftConfig.from_pretrained(str(adapter))
    if getattr(config, "lora_alpha", None) == 0:  # verl's merger writes that if it finds no alpha
        raise UsageError(f"lora_alpha is 0 in {adapter / _ADAPTER_CONFIG}. Set it to the alpha that you trained with")
    try:
        model = peft.PeftModel(base, config)
        unused = model.load_adapter(str(adapter), "default", torch_device="cpu").unexpected_keys
    except (RuntimeError, ValueError) as error:
        unused = [str(error)[:300]]
    if unused:
        raise UsageError(f"the LoRA adapter does not fit its base model: {unused[0]}. Check --base-model")
    return model.merge_and_unload()
