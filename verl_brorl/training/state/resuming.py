"""What may differ between a checkpoint and a run that resumes from it: N, the learning rate, the seed and the data."""

import functools
import hashlib
import json
import logging
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import transfer_queue as tq
from omegaconf import DictConfig

from verl_brorl.config.seeds import data_seed
from verl_brorl.rows import parse_key

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class DataOrder:
    """What fixes the order of the training prompts. A checkpoint's position in the data is a count into that order."""

    prompts: int
    digest: str  # of the prompts, in the files' order
    shuffle: bool
    loader_workers: int

    @classmethod
    def from_dataset(cls, dataset: Any, data: DictConfig) -> "DataOrder":
        """Returns the dataset's size, a digest of its prompts, and the loader's settings that affect their order."""
        digest = hashlib.sha256()
        # A user's own dataset class may hold no such table. Then only its length is compared.
        table = getattr(dataset, "dataframe", None)
        if data.prompt_key in getattr(table, "column_names", ()):
            for batch in table.select_columns([data.prompt_key]).iter(1024):  # type: ignore[union-attr]
                digest.update(json.dumps(batch[data.prompt_key], sort_keys=True, default=str).encode())
        return cls(len(dataset), digest.hexdigest()[:16], bool(data.shuffle), data.dataloader_num_workers)

    def describe_change_since(self, saved: "DataOrder") -> str | None:
        """Returns a phrase that says how the data's order differs from the saved one, or None if it does not."""
        if self.prompts != saved.prompts:
            return f"it had {saved.prompts} prompts, and now has {self.prompts}"
        if self.digest != saved.digest:
            return f"its {self.prompts} prompts are others, or in another order"
        if self.shuffle != saved.shuffle:
            return f"data.shuffle was {saved.shuffle}"
        if self.loader_workers != saved.loader_workers:
            return f"data.dataloader_num_workers was {saved.loader_workers}"
        return None


class Resumption:
    """Reconciles a checkpoint with this run's settings. `saved` is always the plugin's state in the checkpoint."""

    def __init__(self, config: DictConfig, dataset: Any, kl_controller: Any = None) -> None:
        self._config, self._dataset = config, dataset
        self._adaptive_kl = kl_controller if kl_controller and config.algorithm.kl_ctrl.type == "adaptive" else None

    @functools.cached_property
    def _data_order(self) -> DataOrder:
        """Returns the description of this run's training data and its order."""
        return DataOrder.from_dataset(self._dataset, self._config.data)

    def state(self) -> dict[str, Any]:
        """Returns what a checkpoint keeps: N, the data's order and seed, and an adaptive KL coefficient."""
        state = {"n": self._config.actor_rollout_ref.rollout.n, "data_order": asdict(self._data_order)}
        state["seeds"] = {"data": data_seed(self._config)}
        if self._adaptive_kl:
            state["kl"] = {"start": self._config.algorithm.kl_ctrl.kl_coef, "now": float(self._adaptive_kl.value)}
        return state

    def apply_learning_rates(
        self, saved: Mapping[str, Any], step: int, updates_per_step: int, actor: Any, critic: Any
    ) -> None:
        """Gives the actor and critic their configured learning rates in place of the checkpoint's, and logs both."""
        old_rate, rate = actor.restore_configured_optimizer(step * updates_per_step)[0]
        old_n, n = saved["n"], self._config.actor_rollout_ref.rollout.n
        logger.log(
            logging.INFO if old_n in (n, None) and old_rate == rate else logging.WARNING,
            "Resuming after step %d. N was %s and is now %d. The learning rate was %s and is now %s.",
            *(step, old_n or "not recorded", n, _format_rate(old_rate), _format_rate(rate)),
        )
        if critic is not None:
            rates = critic.restore_configured_optimizer(step * updates_per_step)[0]
            logger.info("The critic's learning rate was %s and is now %s.", *map(_format_rate, rates))

    def restore_kl_coefficient(self, saved: Mapping[str, Any]) -> None:
        """Restores the adaptive KL coefficient, unless `kl_coef` has changed, which applies as a new rate does."""
        if saved["kl"] and self._adaptive_kl and saved["kl"]["start"] == self._config.algorithm.kl_ctrl.kl_coef:
            self._adaptive_kl.value = saved["kl"]["now"]

    def describe_data_change(self, saved: Mapping[str, Any]) -> str | None:
        """Returns a phrase that says how the training data has changed since the checkpoint, or None."""
        return self._data_order.describe_change_since(DataOrder(**saved["data_order"])) if saved["data_order"] else None

    def seed_data_order(self, loader: Any) -> None:
        """Seeds the loader's shuffling, if `brorl.seed` is set."""
        if self._config.data.shuffle and self._config.brorl.seed is not None:
            loader.sampler.generator.manual_seed(data_seed(self._config))

    def has_new_seed(self, saved: Mapping[str, Any]) -> bool:
        """Returns True if the data's seed differs from the checkpoint's. One without seeds predates `brorl.seed`."""
        if saved["seeds"] is None:
            return self._config.brorl.seed is not None
        return saved["seeds"]["data"] != data_seed(self._config)

    def resume_data_iterator(self, saved: Mapping[str, Any], loader: Any) -> Iterator[Any] | None:
        """Returns an iterator over the rest of the checkpoint's epoch, or None if the data or its seed has changed.

        The loader then starts a new epoch.
        """
        change = self.describe_data_change(saved)
        if not change and self._config.data.shuffle and self.has_new_seed(saved):
            change = "another seed gave its order"
        if not change:
            try:
                return iter(loader)
            except StopIteration:  # a checkpoint without a record of its data can only show that it had more
                change = f"it had more than the {len(self._dataset)} prompts that it has now"
        logger.warning("The training data has changed since the checkpoint: %s. A new pass over it starts.", change)
        loader.next_iter_state = None
        return None


def clean_restored_rows(partition: str) -> None:
    """Cleans the TransferQueue that an async checkpoint restored, and deletes the rows whose groups are gone.

    Groups that stock verl left in one lack our tags, so they are marked to be generated again.
    """
    tags = tq.kv_list(partition).get(partition, {})
    uid_of = {key: parse_key(key)[0] for key, tag in tags.items() if not tag.get("is_prompt")}
    if uids := list({uid for key, uid in uid_of.items() if "loss_tokens" not in tags[key]} & tags.keys()):
        tq.kv_batch_put(uids, partition, tags=[{"status": "pending"}] * len(uids))
    # verl saves the step's own rows too, though their groups are gone and nothing will ever clear them.
    if orphans := [key for key, uid in uid_of.items() if uid not in tags]:
        tq.kv_clear(orphans, partition)


def _format_rate(rate: float | None) -> str:
    return "unknown" if rate is None else f"{rate:.4g}"
