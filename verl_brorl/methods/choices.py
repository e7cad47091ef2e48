"""Which prompts of the data are sampled: the base class of a choice, and the default choice."""

from collections.abc import Mapping, Sequence
from typing import Any

from verl_brorl.config.settings import Settings
from verl_brorl.record.table import PromptHistory
from verl_brorl.rows import Group


class PromptChoice:
    """Gives each prompt, in the data's usual order, its chance of being sampled. This class samples all."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def chance(self, history: PromptHistory, prompt: Mapping[str, Any]) -> float:
        """Returns the chance, from 0 to 1, that the prompt is sampled now. `prompt` is the dataset's row.

        Below `brorl.revisit.floor`, the floor applies.
        """
        return 1.0

    def observe(self, groups: Sequence[Group]) -> Mapping[str, float] | None:
        """Receives the groups that ended in a step, whether or not the filter kept them. It may return metrics."""
        return None

    def state_dict(self) -> dict[str, Any]:
        """Returns what a checkpoint should hold, as JSON."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        pass


class SkipStreaks(PromptChoice):
    """The default choice, which skips prompts that stay solved or unsolved. As in GRESO, but at a fixed base."""

    def chance(self, history: PromptHistory, prompt: Mapping[str, Any]) -> float:
        """Returns the chance of sampling the prompt: base^z after z visits in a row of all right, or all wrong."""
        revisit = self.settings.revisit
        return (revisit.solved if history.streak > 0 else revisit.unsolved) ** abs(history.streak)
