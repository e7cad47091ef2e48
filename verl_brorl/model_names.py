"""Finds a mistyped name of a model, without downloading anything."""

import difflib
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub.errors import (
    CacheNotFound,
    GatedRepoError,
    HFValidationError,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
)

_CONFIG = "config.json"
_PATIENCE_S = 10


def is_path(name: str) -> bool:
    """Any other text may name a model on the Hub."""
    return name.startswith(("/", "./", "../", "~")) or name.count("/") > 1 or os.path.exists(name)


def folder_problem(name: str) -> str | None:
    folder = Path(name).expanduser()
    if not folder.exists():
        return f"does not exist. {_did_you_mean(name, _neighbours(name))}Name a model's folder, or a model on the Hub"
    if not (folder / _CONFIG).exists():
        return f"has no {_CONFIG}. Name a model's folder. A checkpoint of verl's must be merged into one first"
    return None


def hub_problem(name: str) -> str | None:
    """None also if the Hub cannot be reached, since the workers may reach it or have the model already."""
    try:
        if not isinstance(hub.try_to_load_from_cache(name, _CONFIG), str):
            hub.get_hf_file_metadata(hub.hf_hub_url(name, _CONFIG), timeout=_PATIENCE_S)
    except GatedRepoError:
        return "is gated. Accept its terms on the Hub, and run `hf auth login` here"
    except RemoteEntryNotFoundError:
        return f"has no {_CONFIG} on the Hub. Name a model in the format of transformers"
    except (RepositoryNotFoundError, HFValidationError):
        return (
            f"is no folder here, and no model on the Hub. {_did_you_mean(name, _neighbours(name) + _on_the_hub(name))}"
            "For a private model, run `hf auth login` here. Give a folder that only the workers have by its whole path"
        )
    except Exception:  # the network, a proxy or offline mode, each with its own kinds
        return None
    return None


def _neighbours(name: str) -> list[str]:
    parent = os.path.dirname(name)
    return [os.path.join(parent, file.parent.name) for file in Path(parent).expanduser().glob(f"*/{_CONFIG}")]


def _on_the_hub(name: str) -> list[str]:
    """Those that this machine has used, the most downloaded of the same owner, and those that a search finds."""
    owner, _, model = name.rpartition("/")
    names: list[str] = []
    with suppress(CacheNotFound):
        names += [repo.repo_id for repo in hub.scan_cache_dir().repos if repo.repo_type == "model"]
    for query in [{"author": owner}] * bool(owner) + [{"search": model}]:
        with suppress(Exception):  # a mirror may have no search
            names += [found.id for found in hub.HfApi().list_models(sort="downloads", limit=500, **query)]
    return names


def _did_you_mean(name: str, names: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, set(names) - {name}, n=1, cutoff=0.7)
    return f"Did you mean {close[0]}? " if close else ""
