"""Which prompts of the data are sampled: the seam, and the default choice."""

from collections.abc import Mapping, Sequence
from typing import Any

from verl_brorl.config.settings import Settings
from verl_brorl.record.table import PromptHistory
from verl_brorl.rows import Group


class PromptChoice:
    """The data comes in its usual order, and each prompt is drawn or passed over. This class draws all."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def chance(self, history: PromptHistory, prompt: Mapping[str, Any]) -> float:
        """From 0 to 1. `prompt` is the dataset's row. Below `brorl.revisit.floor`, the floor applies."""
        return 1.0

    def observe(self, groups: Sequence[Group]) -> Mapping[str, float] | None:
        """After each step, the groups that ended in it, whether or not the filter kept them. May return metrics."""
        return None

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint should hold, as JSON."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        pass


class SkipStreaks(PromptChoice):
    """The default: base^z after z visits in a row that were all right, or all wrong. As in GRESO, at a fixed base."""

    def chance(self, history: PromptHistory, prompt: Mapping[str, Any]) -> float:
        revisit = self.settings.revisit
        return (revisit.solved if history.streak > 0 else revisit.unsolved) ** abs(history.streak)
