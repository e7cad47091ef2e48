"""Warns once if `brorl.share_prompts` would save a run much of its training compute."""

import logging
import math
from collections import defaultdict
from collections.abc import Sequence

from omegaconf import DictConfig

from verl_brorl.config.prompt_sharing import WORTH_SAYING, can_share_prompts, saved_tokens
from verl_brorl.rows import Row

logger = logging.getLogger(__name__)

_STEPS_WATCHED = 3


class SharingAdvice:
    def __init__(self, config: DictConfig) -> None:
        self._config = config
        self._steps_left = 0 if config.brorl.share_prompts else _STEPS_WATCHED

    def warn_if_worthwhile(self, mini_batches: Sequence[Sequence[Row]]) -> None:
        """Warns once, in the first steps, if `brorl.share_prompts` would save a large share of the update's tokens."""
        if not (self._steps_left and mini_batches):
            return
        self._steps_left -= 1
        share = sum(map(self._saved_tokens, mini_batches)) / sum(row.seq_len for rows in mini_batches for row in rows)
        if share > WORTH_SAYING and can_share_prompts(self._config):
            self._steps_left = 0
            logger.warning(
                "brorl.share_prompts=true would spare about %.0f%% of this update's tokens, with the same gradient, by "
                "computing each group's prompt once.",
                100 * share,
            )

    def _saved_tokens(self, rows: Sequence[Row]) -> int:
        """Estimates how many of this mini-batch's tokens would be saved by computing each group's prompt once."""
        groups, ranks = defaultdict(list), self._config.trainer.nnodes * self._config.trainer.n_gpus_per_node
        for row in rows:
            groups[row.uid, row.prompt_len].append(row.response_len)
        return sum(
            saved_tokens(self._config, prompt, responses, math.ceil(ranks * len(responses) / len(rows)))
            for (_, prompt), responses in groups.items()
        )
