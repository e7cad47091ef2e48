"""Whether a checkpoint's place in the training data still means anything. It is a count into one order of prompts."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any

from omegaconf import DictConfig


@dataclass(frozen=True)
class DataOrder:
    prompts: int
    digest: str  # of the prompts, in the files' order
    shuffle: bool
    loader_workers: int

    @classmethod
    def of(cls, dataset: Any, data: DictConfig) -> "DataOrder":
        digest = hashlib.sha256()
        # A user's own dataset class may hold no such table. Then only its length is compared.
        table = getattr(dataset, "dataframe", None)
        if data.prompt_key in getattr(table, "column_names", ()):
            for batch in table.select_columns([data.prompt_key]).iter(1024):  # type: ignore[union-attr]
                digest.update(json.dumps(batch[data.prompt_key], sort_keys=True, default=str).encode())
        return cls(len(dataset), digest.hexdigest()[:16], bool(data.shuffle), data.dataloader_num_workers)

    def change_since(self, saved: "DataOrder") -> str | None:
        if self.prompts != saved.prompts:
            return f"it had {saved.prompts} prompts, and now has {self.prompts}"
        if self.digest != saved.digest:
            return f"its {self.prompts} prompts are others, or in another order"
        if self.shuffle != saved.shuffle:
            return f"data.shuffle was {saved.shuffle}"
        if self.loader_workers != saved.loader_workers:
            return f"data.dataloader_num_workers was {saved.loader_workers}"
        return None
