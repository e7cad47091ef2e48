"""Counts the prompts that `data.filter_overlong_prompts` has dropped, of which verl only prints what is left."""

import logging
from typing import Any

from datasets import Dataset
from omegaconf import DictConfig
from verl.utils.dataset.rl_dataset import RLHFDataset

from verl_brorl.errors import UsageError

logger = logging.getLogger(__name__)


def report_dropped_prompts(data: DictConfig, datasets: dict[str, Any]) -> None:
    """Warns how many prompts verl's length filter has dropped from each dataset, and raises if it dropped all.

    `datasets` are by their key in `data`. Only verl's class and its subclasses have that filter.
    """
    for key, dataset in datasets.items():
        table = getattr(dataset, "dataframe", None)
        if not (data.filter_overlong_prompts and isinstance(dataset, RLHFDataset) and isinstance(table, Dataset)):
            continue
        rows = table.data.num_rows  # before the filter, which only adds an index to the table
        if (max_samples := getattr(dataset, "max_samples", -1)) > 0:
            rows = min(rows, max_samples)
        if len(table) == rows:
            continue
        message = (
            f"data.filter_overlong_prompts has dropped {rows - len(table):,} of the {rows:,} prompts in data.{key}, "
            f"which are longer than data.max_prompt_length={data.max_prompt_length} or fail in the chat template. "
            "To keep long ones, raise that length."
        )
        if not len(table):
            raise UsageError(message)
        logger.warning("%s", message)
