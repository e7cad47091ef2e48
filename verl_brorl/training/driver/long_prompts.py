"""Counts the prompts that `data.filter_overlong_prompts` has dropped, of which verl only prints what is left."""

import logging
from typing import Any

from omegaconf import DictConfig
from verl.utils.dataset.rl_dataset import RLHFDataset

from verl_brorl.errors import UsageError

logger = logging.getLogger(__name__)


def report_dropped_prompts(data: DictConfig, datasets: dict[str, Any]) -> None:
    """`datasets` are by their key in `data`. A class of the user's may leave out rows for other reasons."""
    for key, dataset in datasets.items():
        if not (type(dataset) is RLHFDataset and data.filter_overlong_prompts):
            continue
        rows = dataset.dataframe.data.num_rows  # a filter keeps the table, and adds an index
        rows = min(rows, dataset.max_samples) if dataset.max_samples > 0 else rows
        if len(dataset) == rows:
            continue
        message = (
            f"data.filter_overlong_prompts has dropped {rows - len(dataset):,} of the {rows:,} prompts in data.{key}, "
            f"which are longer than data.max_prompt_length={data.max_prompt_length} or fail in the chat template. "
            "To keep long ones, raise that length."
        )
        if not len(dataset):
            raise UsageError(message)
        logger.warning("%s", message)
