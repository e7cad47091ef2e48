"""Generation for large groups: the manager, its workers, expert rows and dynamic sampling."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from verl_brorl.rollout.manager import LargeNRolloutManager

__all__ = ["LargeNRolloutManager"]


def __getattr__(name: str) -> Any:
    # Lazy, so that the tracker of groups needs neither Ray nor verl's trainer.
    if name == "LargeNRolloutManager":
        from verl_brorl.rollout.manager import LargeNRolloutManager

        return LargeNRolloutManager
    raise AttributeError(name)
