"""What the reward needs from a launch: its settings, and rows that it can score safely."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from verl.utils.reward_score import default_compute_score

from verl_brorl.config.derived import OUR_REWARD, filter_metric, uses_our_reward, verl_reward_uses_sandbox
from verl_brorl.config.nodes import live_nodes_with, run_on_nodes
from verl_brorl.config.settings import Settings
from verl_brorl.errors import UsageError
from verl_brorl.rewards.routing import VERLS_MEMORY_MB, find_domain, find_scorer, require_confined
from verl_brorl.rewards.scoring import require_scorable, required_tools
from verl_brorl.rewards.spec import RewardSpec

_OPTIONS = "reward.custom_reward_function.reward_kwargs"
_VERLS_AGENTS = ("single_turn_agent", "tool_agent")
_OBJECT_AS_TEXT = re.compile(r"""\s*\{\s*(["'])\w+\1\s*:""")
KEEP_OWN_REWARD = (
    "To keep verl's own scorer, use +method=NAME in place of the recipe, or set "
    "reward.custom_reward_function.path=null. Otherwise name a reward of your own there."
)


def reward_problems(config: DictConfig) -> Iterator[str]:
    """Yields a message for each setting under which the reward that the user has named would not be used."""
    function, model = config.reward.custom_reward_function, config.reward.reward_model
    file = (function.path or "").removeprefix("file://")
    if file.startswith("/") and not Path(file).exists():  # Ray's working_dir may hold a relative one
        yield f"reward.custom_reward_function.path={file} does not exist. Correct it."
    if file.replace("/", ".").startswith(OUR_REWARD.replace("/", ".")) and file != OUR_REWARD:
        yield f"reward.custom_reward_function.path={file} would not get the brorl: settings. Write {OUR_REWARD}."
    if not model.enable:
        return
    if file == OUR_REWARD and not (function.get("reward_kwargs") or {}).get("scorers"):
        yield (
            f"verl prefers reward.custom_reward_function.path={file} to the reward model, which would be loaded and "
            "never called. Remove that path, or set reward.reward_model.enable=false."
        )
    if not file and (metric := filter_metric(config)) not in (None, "reward"):
        yield (
            f"A reward model gives only a score, and no {metric} for dynamic sampling. "
            "Set algorithm.filter_groups.metric=reward, or algorithm.filter_groups.enable=false."
        )
    if OmegaConf.is_missing(model.rollout, "name"):
        yield "The reward model has no server. Set reward.reward_model.rollout.name=vllm."


def _uses_verl_reward_manager(config: DictConfig) -> bool:
    """Returns whether the reward manager is verl's naive or dapo. Another may score without the reward function."""
    manager = config.reward.reward_manager
    return manager.source == "register" and manager.name in ("naive", "dapo")


def _uses_verl_default_reward(config: DictConfig) -> bool:
    reward = config.reward
    return _uses_verl_reward_manager(config) and not (reward.custom_reward_function.path or reward.reward_model.enable)


def _dataset_columns(dataset: Any) -> Sequence[str]:
    """Returns the column names of a verl dataset's table. A dataset class of the user's may have no table."""
    return getattr(getattr(dataset, "dataframe", None), "column_names", ())


def unique_values(dataset: Any, column: str) -> list[Any]:
    """Returns the distinct values in a column of a verl dataset, or none if it has no such column."""
    return dataset.dataframe.unique(column) if column in _dataset_columns(dataset) else []


def _require_known_sources(config: DictConfig, datasets: Iterable[Any]) -> None:
    """Raises if the data has a `data_source` for which verl's default reward function has no scorer."""
    # An agent loop of the user's may score its own rollouts, and a dataset class may rename the sources.
    if config.actor_rollout_ref.rollout.agent.default_agent_loop not in _VERLS_AGENTS or config.data.custom_cls.path:
        return
    for dataset in datasets:
        if "agent_name" in _dataset_columns(dataset):
            continue
        if unknown := [source for source in unique_values(dataset, "data_source") if not _verl_has_scorer(source)]:
            raise UsageError(
                f"verl's own reward does not know the data_source {', '.join(map(str, unknown[:5]))}. For this "
                "package's reward, add reward.custom_reward_function.path=pkg://verl_brorl.rewards, or name your own."
            )


def _verl_has_scorer(source: Any) -> bool:
    """Returns whether verl's default reward function has a scorer for this data source.

    verl has no list of its sources. Each scorer fails at once on a response of None, so nothing is scored.
    """
    try:
        default_compute_score(str(source), None, None)
    except ImportError as error:
        raise UsageError(f"verl's scorer of {source} cannot be imported: {error}. Install {error.name}.") from error
    except Exception as error:
        return not isinstance(error, NotImplementedError)
    return True


def copy_settings_to_verl(config: DictConfig, settings: Settings) -> None:
    """Copies the settings that our reward and estimators need to the config nodes that verl passes to them.

    verl gives our reward only its `reward_kwargs`, and an estimator under its own stages only `algorithm`.
    """
    if settings.right_at != Settings.right_at:
        OmegaConf.update(config, "algorithm.right_at", settings.right_at, force_add=True)
    if not uses_our_reward(config):
        return
    service, options = config.reward.sandbox_fusion, config.reward.custom_reward_function.get("reward_kwargs") or {}
    for name in ("right_at", "unconfined_code"):
        value = getattr(settings, name)
        if options.get(name, value) != value:
            raise UsageError(f"{_OPTIONS}.{name} is for runs without a method or a recipe. Set brorl.{name} instead.")
        if value != getattr(Settings, name):
            OmegaConf.update(config, f"{_OPTIONS}.{name}", value, force_add=True)
    if service.url or service.memory_limit_mb != VERLS_MEMORY_MB:
        given = {
            name: value for name in ("url", "max_concurrent", "memory_limit_mb") if (value := service[name]) is not None
        }
        OmegaConf.update(config, f"{_OPTIONS}.sandbox_fusion", given, force_add=True)


def require_scorable_rows(config: DictConfig, datasets: Sequence[Any]) -> None:
    """Raises if the run's reward cannot score some row of these datasets safely, on every node."""
    if (has_service := verl_reward_uses_sandbox(config)) is not None and not config.brorl.unconfined_code:
        for dataset in datasets:
            for source in unique_values(dataset, "data_source"):
                require_confined(source, has_service)
    if _uses_verl_default_reward(config):
        _require_known_sources(config, datasets)
    if not uses_our_reward(config):
        return
    options = dict(config.reward.custom_reward_function.get("reward_kwargs") or {})
    # Ray starts an actor only on a node that has CPUs, and may restart it on any of those.
    nodes = live_nodes_with("CPU")
    tried: set[str] = set()
    for dataset in datasets:
        for row in _scoring_inputs(dataset):
            source, gold = row["data_source"], _ground_truth(row)
            try:
                if (
                    len(nodes) > 1
                    and (tools := required_tools(source, gold, options.get("scorers")))
                    and tools not in tried
                ):
                    _require_on_all_nodes(nodes, partial(require_scorable, source, gold, **options))
                    tried.add(tools)
                require_scorable(source, gold, **options)
            except UsageError as error:
                raise UsageError(f"The rows of {source} cannot be scored: {error}") from error
        require_readable_golds(config, _scoring_inputs(dataset))


def _require_on_all_nodes(nodes: list[dict[str, Any]], require: Callable[[], None]) -> None:
    """Runs a check on each node, and raises with the names of all where it fails and the first one's message."""

    def error_message() -> str | None:
        try:
            require()
        except (UsageError, OSError) as error:
            return str(error)
        return None

    if bad := [(node, cause) for node, cause in zip(nodes, run_on_nodes(nodes, error_message), strict=True) if cause]:
        names = ", ".join(f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']})" for node, _ in bad)
        raise UsageError(f"on {len(bad)} of {len(nodes)} nodes, {names}: {bad[0][1]}")


def _scoring_inputs(dataset: Any) -> Iterator[dict[str, Any]]:
    """Yields each row of a verl dataset, with only the columns that decide how it is scored."""
    columns = set(_dataset_columns(dataset))
    if {"data_source", "reward_model"} <= columns:
        table = dataset.dataframe.select_columns(sorted(columns & {"data_source", "reward_model", "agent_name"}))
        for rows in table.iter(batch_size=256):
            yield from (dict(zip(rows, values, strict=True)) for values in zip(*rows.values(), strict=True))


def _ground_truth(row: Mapping[str, Any]) -> Any:
    return (row["reward_model"] or {}).get("ground_truth")


def require_readable_golds(config: DictConfig, rows: Iterable[Mapping[str, Any]]) -> None:
    """Refuses a source in which our reward can read no ground truth, since every response to it would score 0."""
    if not (uses_our_reward(config) and _uses_verl_reward_manager(config)) or config.data.custom_cls.path:
        return
    scorers = (config.reward.custom_reward_function.get("reward_kwargs") or {}).get("scorers")
    default_agent = config.actor_rollout_ref.rollout.agent.default_agent_loop
    problems: dict[Any, str | None] = {}  # by source. None once one of its golds has been read
    for row in rows:
        source, gold = row["data_source"], _ground_truth(row)
        # An agent loop of the user's may score its own rollouts.
        if problems.get(source, "") is None or (row.get("agent_name") or default_agent) not in _VERLS_AGENTS:
            continue
        spec = find_scorer(source, scorers) or find_domain(source, gold)
        if not isinstance(spec, RewardSpec):
            problems[source] = None
        elif isinstance(gold, str) and _OBJECT_AS_TEXT.match(gold) and not spec.claims(gold):
            problems[source] = "a dict written as text"
        else:
            problems[source] = spec.gold_problem(gold, False)
    for source, problem in problems.items():
        if problem:
            raise UsageError(
                f"This package's reward can read no gold of {source}, so every response would score 0. The last "
                f"reward_model.ground_truth is {problem}. {KEEP_OWN_REWARD}"
            )
