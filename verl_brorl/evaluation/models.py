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
from verl_brorl.files.writing import atomic_output

_WEIGHTS = (".safetensors", ".bin", ".pt", ".distcp")
_LATEST = "latest_checkpointed_iteration.txt"
_ADAPTER_CONFIG, _LORA_META = "adapter_config.json", "lora_train_meta.json"
_ADAPTER_FOLDERS = ("", "lora_adapter", "adapter")  # as PEFT, verl's merger and Megatron's bridge save one


def locate(name: str) -> Path | None:
    """Resolves MODEL to a folder: a model's, a checkpoint's actor, or that of a run's latest checkpoint.

    It returns None for a whole model on the hub.
    """
    path = Path(name).expanduser()
    if not path.is_dir():
        if path.exists() or name.startswith(("/", ".", "~")) or name.count("/") > 1:
            raise UsageError(f"{name} is no folder. MODEL is a model's folder, a verl checkpoint or a name on the hub")
        return _download_if_lora(name)
    if (path / _LATEST).exists():
        path /= f"global_step_{(path / _LATEST).read_text().strip()}"
    path = (path / "actor" if (path / "actor").is_dir() else path).resolve()
    return path.parent if path.name == "huggingface" and (path.parent / _LORA_META).exists() else path


def _download_if_lora(name: str) -> Path | None:
    """Downloads a repository of the hub if it holds a LoRA adapter, and returns its folder. Otherwise returns None."""
    import huggingface_hub as hub
    from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, HFValidationError

    for part in _ADAPTER_FOLDERS:
        with suppress(EntryNotFoundError, HfHubHTTPError, HFValidationError):  # loading the model names a bad name
            hub.hf_hub_download(name, _ADAPTER_CONFIG, subfolder=part)
            break
    else:
        return None
    return Path(hub.snapshot_download(name))


def weights_fingerprint(folder: Path) -> dict[str, Any]:
    """Returns each weight file's size and time of modification, so that a resume cannot mix two models."""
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
        """Returns the folder's weights, and finds the base model of a lone LoRA adapter. Refuses a needless `base`."""
        weights = cls(folder, base)
        adapter, is_whole = weights._adapter_folder, _holds_full_model(weights._config_folder)
        if base and (is_whole or not (adapter or weights._trained_with_lora)):
            raise UsageError(f"--base-model is for a LoRA adapter that comes alone, and {folder} is none. Leave it out")
        if adapter and not (is_whole or base):
            named = json.loads((adapter / _ADAPTER_CONFIG).read_bytes()).get("base_model_name_or_path")
            if not (base := str(folder.parent) if _holds_full_model(folder.parent) and not named else named):
                raise _missing_base_error(folder)
        return cls(folder, base and str(locate(base) or base))

    @property
    def _config_folder(self) -> Path:
        """Returns the folder or subfolder with the config and the tokenizer."""
        parts = (self.folder / "huggingface", self.folder / "model/huggingface")
        return next((part for part in parts if part.is_dir()), self.folder)

    @property
    def _adapter_folder(self) -> Path | None:
        """Returns the folder with the LoRA adapter, or None if there is none."""
        folders = (self._config_folder / part for part in _ADAPTER_FOLDERS)
        return next((folder for folder in folders if (folder / _ADAPTER_CONFIG).exists()), None)

    @property
    def _trained_with_lora(self) -> bool:
        return (self.folder / _LORA_META).exists()

    @property
    def tokenizer(self) -> str:
        """Returns where to load the tokenizer from: this folder if it has one, and otherwise the base model."""
        has_own = (self._config_folder / "tokenizer_config.json").exists()
        return str(self._config_folder) if has_own or not self.base else self.base

    def settings(self) -> dict[str, Any]:
        """Returns the paths and fingerprints that identify these weights on a resume.

        `adapter` also tells such a folder from one that an earlier release sampled without the adapter.
        """
        settings = {"model": str(self.folder), "weights": weights_fingerprint(self.folder)}
        if self.base or self._adapter_folder or (self._trained_with_lora and _holds_full_model(self._config_folder)):
            base = Path(self.base) if self.base and Path(self.base).is_dir() else None
            return settings | {"adapter": {"base": self.base, "weights": base and weights_fingerprint(base)}}
        return settings

    def ensure_hf_model(self, out: Path, trust_remote_code: bool) -> Path:
        """Returns a folder with a whole Hugging Face model. A sharded checkpoint or an adapter is exported to `out`."""
        has_lora = bool(self._adapter_folder) or self._trained_with_lora
        if _holds_full_model(self._config_folder) and not has_lora:
            return self._config_folder
        target = out / f"model-{hashlib.sha256(json.dumps(self.settings()).encode()).hexdigest()[:8]}"
        if not _holds_full_model(target):
            print(f"Exporting {self.folder} to {target}", file=sys.stderr)
            with atomic_output(target) as draft:
                (self._export_with_lora if has_lora else self._export)(draft, trust_remote_code)
        return target

    def _export(self, target: Path, trust_remote_code: bool) -> None:
        """Merges a sharded FSDP or Megatron checkpoint into a Hugging Face model at `target`, with verl's merger."""
        backend = "fsdp" if any(self.folder.glob("model_world_size_*")) else "megatron"
        command = [sys.executable, "-m", "verl.model_merger", "merge", "--backend", backend]
        command += ["--local_dir", str(self.folder), "--target_dir", str(target)]
        if trust_remote_code:
            command.append("--trust-remote-code")
        merger = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if merger.returncode:
            raise UsageError(f"verl's merger could not export {self.folder}:\n{merger.stderr[-1500:]}")
        if (target / "lora_adapter").exists():
            raise UsageError(f"{self.folder} has a LoRA adapter but no {_LORA_META}, so its alpha is unknown")

    def _export_with_lora(self, target: Path, trust_remote_code: bool) -> None:
        """Merges the LoRA adapter into its base model, and saves that with its tokenizer at `target`."""
        from verl.utils.tokenizer import hf_processor, hf_tokenizer

        with TemporaryDirectory(dir=target.parent) as parts:
            if adapter := self._adapter_folder:
                base = self.base or str(self._config_folder)
            else:
                base, adapter = self._split_checkpoint(parts, trust_remote_code), Path(parts, "lora_adapter")
            merged = _merge_lora(load_model(base, "float32", trust_remote_code), adapter)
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
                    raise _missing_base_error(folder)
                else:
                    super().save_hf_model_and_tokenizer(state_dict)

        places = {"local_dir": str(folder), "target_dir": target, "hf_model_config_path": str(self._config_folder)}
        merger = Merger(ModelMergerConfig("merge", "fsdp", trust_remote_code=trust_remote_code, **places))
        with redirect_stdout(sys.stderr):
            if files := list(self._config_folder.glob("*.safetensors")):  # hf_model, under the names that PEFT gave
                merger.save_hf_model_and_tokenizer({k: v for file in files for k, v in load_file(file).items()})
            else:
                merger.merge_and_save()
        return base or target


def _holds_full_model(folder: Path) -> bool:
    """Returns whether the folder has a Hugging Face config, and weights other than an adapter."""
    files = (file for file in folder.glob("*") if not file.name.startswith(("adapter_", "training_args")))
    return (folder / "config.json").exists() and any(file.suffix in _WEIGHTS[:2] for file in files)


def _missing_base_error(folder: Path) -> UsageError:
    return UsageError(f"{folder} holds only a LoRA adapter. Name the model that it was trained from with --base-model")


def load_model(name: str, dtype: str, trust_remote_code: bool, **options: Any) -> Any:
    """Loads a model with transformers, and refuses one whose weights are missing or do not fit its config.

    It takes the class that verl trains, whose weights have other names if the model also has a vision tower.
    """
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
    """Refuses a model that lacks some of its weights, without loading any into memory.

    vLLM would leave the missing weights of a linear layer uninitialised.
    """
    from transformers import PretrainedConfig

    try:
        if "quantization_config" not in PretrainedConfig.get_config_dict(name)[0]:
            load_model(name, "auto", trust_remote_code, device_map="meta")
    except UsageError:
        raise
    except Exception as error:  # vLLM reads formats and architectures that transformers does not
        print(f"Whether {name} has all its weights could not be checked: {str(error)[:200]!r}", file=sys.stderr)


def _merge_lora(base: Any, adapter: Path) -> Any:
    """Returns the base model with the adapter merged into it. Refuses an adapter that does not fit."""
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
