"""What the reward needs from a launch: the address of a sandbox service, and rows that it can score."""

from collections.abc import Iterable
from typing import Any

from omegaconf import DictConfig, OmegaConf
from verl.utils.reward_score import default_compute_score

from verl_brorl.errors import UsageError
from verl_brorl.rewards.scoring import require_scorable

_VERLS_AGENTS = ("single_turn_agent", "tool_agent")
_OUR_PATHS = ("pkg://verl_brorl.rewards", "pkg://verl_brorl/rewards", "pkg://verl_brorl.rewards.scoring")


def _uses_our_reward(config: DictConfig) -> bool:
    function = config.reward.custom_reward_function
    return function.path in _OUR_PATHS and function.name == "compute_score"


def _uses_verls_reward(config: DictConfig) -> bool:
    """A reward manager of the user's, or a reward model, may score in its place."""
    reward = config.reward
    is_verls_manager = reward.reward_manager.source == "register" and reward.reward_manager.name in ("naive", "dapo")
    return is_verls_manager and not (reward.custom_reward_function.path or reward.reward_model.enable)


def _require_known_sources(config: DictConfig, datasets: Iterable[Any]) -> None:
    agent = config.actor_rollout_ref.rollout.agent
    for dataset in datasets:
        table = getattr(dataset, "dataframe", None)
        columns = getattr(table, "column_names", ())
        # An agent loop of the user's may score its own rollouts, and a dataset class may rename the sources.
        may_differ = (
            "agent_name" in columns or agent.default_agent_loop not in _VERLS_AGENTS or config.data.custom_cls.path
        )
        if "data_source" not in columns or may_differ:
            continue
        if unknown := [source for source in table.unique("data_source") if not _verl_knows(source)]:  # type: ignore[union-attr]
            raise UsageError(
                f"verl's own reward does not know the data_source {', '.join(map(str, unknown[:5]))}. For this "
                "package's reward, add reward.custom_reward_function.path=pkg://verl_brorl.rewards, or name your own."
            )


def _verl_knows(source: Any) -> bool:
    """verl has no list of its sources. Each scorer fails at once on a response of None, so nothing is scored."""
    try:
        default_compute_score(str(source), None, None)
    except Exception as error:
        return not isinstance(error, NotImplementedError)
    return True


def hand_over_sandbox(config: DictConfig) -> None:
    """verl gives `reward.sandbox_fusion` to its own scorers only."""
    if _uses_our_reward(config) and (service := config.reward.sandbox_fusion).url:
        settings = {name: service[name] for name in ("url", "max_concurrent", "memory_limit_mb")}
        OmegaConf.update(config, "reward.custom_reward_function.reward_kwargs.sandbox_fusion", settings, force_add=True)


def require_scorable_rows(config: DictConfig, datasets: Iterable[Any]) -> None:
    if _uses_verls_reward(config):
        _require_known_sources(config, datasets)
    if not _uses_our_reward(config):
        return
    options = dict(config.reward.custom_reward_function.get("reward_kwargs") or {})
    for dataset in datasets:
        table = getattr(dataset, "dataframe", None)  # a dataset class of the user's may have none
        if not {"data_source", "reward_model"} <= set(getattr(table, "column_names", ())):
            continue
        for rows in table.select_columns(["data_source", "reward_model"]).iter(batch_size=256):  # type: ignore[union-attr]
            for source, reward_model in zip(rows["data_source"], rows["reward_model"], strict=True):
                try:
                    require_scorable(source, (reward_model or {}).get("ground_truth"), **options)
                except UsageError as error:
                    raise UsageError(f"The rows of {source} cannot be scored: {error}") from error
