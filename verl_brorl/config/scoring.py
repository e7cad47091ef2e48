"""What the reward needs from a launch: its settings, and rows that it can score safely."""

from collections.abc import Iterable, Sequence
from typing import Any

from omegaconf import DictConfig, OmegaConf
from verl.utils.reward_score import default_compute_score

from verl_brorl.config.derived import uses_our_reward, verls_scorer_service
from verl_brorl.config.settings import Settings
from verl_brorl.errors import UsageError
from verl_brorl.rewards.routing import VERLS_MEMORY_MB, require_confined
from verl_brorl.rewards.scoring import require_scorable

_OPTIONS = "reward.custom_reward_function.reward_kwargs"
_VERLS_AGENTS = ("single_turn_agent", "tool_agent")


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


def hand_over_settings(config: DictConfig, settings: Settings) -> None:
    """verl gives our reward only its `reward_kwargs`, and an estimator under its own stages only `algorithm`."""
    if settings.right_at != Settings.right_at:
        OmegaConf.update(config, "algorithm.right_at", settings.right_at, force_add=True)
    if not uses_our_reward(config):
        return
    service, options = config.reward.sandbox_fusion, config.reward.custom_reward_function.get("reward_kwargs") or {}
    for name in ("right_at", "unconfined_code"):
        value = getattr(settings, name)
        if options.get(name, value) != value:
            raise UsageError(f"{_OPTIONS}.{name} is for runs without a recipe. Set brorl.{name} instead.")
        if value != getattr(Settings, name):
            OmegaConf.update(config, f"{_OPTIONS}.{name}", value, force_add=True)
    if service.url or service.memory_limit_mb != VERLS_MEMORY_MB:
        given = {
            name: value for name in ("url", "max_concurrent", "memory_limit_mb") if (value := service[name]) is not None
        }
        OmegaConf.update(config, f"{_OPTIONS}.sandbox_fusion", given, force_add=True)


def require_scorable_rows(config: DictConfig, datasets: Sequence[Any]) -> None:
    if (has_service := verls_scorer_service(config)) is not None and not config.brorl.unconfined_code:
        for table in (getattr(dataset, "dataframe", None) for dataset in datasets):
            for source in table.unique("data_source") if "data_source" in getattr(table, "column_names", ()) else ():  # type: ignore[union-attr]
                require_confined(source, has_service)
    if _uses_verls_reward(config):
        _require_known_sources(config, datasets)
    if not uses_our_reward(config):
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
