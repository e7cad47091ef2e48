"""Who judges a row: one of our domains, or a scorer, verl's or the user's, that `reward_kwargs.scorers` names."""

import asyncio
import inspect
import math
import threading
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from cachetools import cached

from verl_brorl.errors import UsageError
from verl_brorl.rewards.domains import DEFAULT_DOMAIN, DOMAINS
from verl_brorl.rewards.spec import RewardSpec, is_right

VERLS_MEMORY_MB = 1024  # its default for reward.sandbox_fusion.memory_limit_mb
_VERLS_CODE_SOURCES = ("apps", "codecontests", "codeforces", "taco")
_VERLS_RIGHT_AT = {"hiyouga/geometry3k": 0.9}  # the last tenth of its score is for the format


def _allowed_scorers() -> str:
    """Returns the values that `reward_kwargs.scorers` takes, as a phrase for error messages."""
    domains = ", ".join(repr(spec.name) for spec in DOMAINS)
    return f"{domains}, 'verl', 'path/to/file.py:function' or 'pkg://module:function'"


def find_domain(data_source: Any, gold: Any = None) -> RewardSpec:
    """Returns the domain that scores a row: the one that recognises its gold, or else its data source.

    The gold comes first, so that a mistyped source cannot send a program to the math reward.
    """
    by_gold = (spec for spec in reversed(DOMAINS) if spec.claims(gold))
    by_name = (spec for spec in reversed(DOMAINS) for name in spec.data_sources if fnmatchcase(str(data_source), name))
    return next(by_gold, None) or next(by_name)


def require_fit(spec: RewardSpec, data_source: Any, gold: Any) -> None:
    """Refuses a row that has reached the default domain with a gold that is meant for another.

    Every response to it would score 0, which looks like a hard problem.
    """
    if spec is not DEFAULT_DOMAIN:
        return
    for other in DOMAINS:
        if other.claims(gold) or other.resembles(gold):
            raise UsageError(
                f"a row of {data_source!r} reached the {spec.name} reward, but its gold looks like one for the "
                f"{other.name} reward. Convert the source with `verl-brorl prepare`, or route it to a scorer that "
                f"reads it with reward_kwargs.scorers. {other.conversion_hint}".rstrip(". ")
            )


def find_scorer(data_source: Any, scorers: Mapping[str, Any] | None) -> Any:
    """Returns the scorer or `RewardSpec` of the first pattern in `scorers` that matches the source, or None."""
    if scorers is None:
        return None
    if not isinstance(scorers, Mapping):
        raise UsageError(f"reward_kwargs.scorers must map data sources to {_allowed_scorers()}, but is {scorers!r}")
    # All are loaded, so that a mistake shows at the first response and not hours later in validation.
    loaded = {str(pattern): name if callable(name) else _load_scorer(name) for pattern, name in scorers.items()}
    return next((scorer for pattern, scorer in loaded.items() if fnmatchcase(str(data_source), pattern)), None)


@cached({}, key=repr, condition=threading.Condition())
def _load_scorer(name: Any) -> Any:
    """Returns the domain of this name, or imports the scorer function that it names."""
    if spec := next((spec for spec in DOMAINS if spec.name == name), None):
        return spec
    target = "pkg://verl.utils.reward_score:default_compute_score" if name == "verl" else str(name)
    path, _, function = target.rpartition(":")
    if not (path and function.isidentifier()):
        raise UsageError(f"reward_kwargs.scorers names {name!r}, but a scorer is {_allowed_scorers()}")

    from verl.utils.import_utils import load_extern_object

    try:
        return load_extern_object(path, function)
    except (ImportError, OSError, AttributeError, RuntimeError) as error:
        raise UsageError(
            f"cannot load {name!r} of reward_kwargs.scorers: {error}. A scorer is {_allowed_scorers()}"
        ) from error


def require_confined(data_source: Any, has_service: bool) -> None:
    """Refuses a source whose responses verl's own scorer would execute on this machine, outside a sandbox."""
    if data_source in _VERLS_CODE_SOURCES and not has_service:
        cause = "runs the model's programs"
        cure = "Set reward.sandbox_fusion.url (in reward_kwargs without the plugin, --sandbox-url in the tools), or use"
    elif str(data_source).startswith("numina_"):
        cause, cure = "passes the model's answers to Python's eval", "No sandbox covers that, so use"
    else:
        return
    raise UsageError(
        f"verl's scorer of {data_source} {cause} on this machine, with your files and keys in reach. {cure} this "
        "package's reward, which confines or only parses them. To accept the risk, set brorl.unconfined_code=true "
        "(--unconfined-code in the tools)."
    )


def verls_right_at(data_source: Any, right_at: float) -> float:
    """Returns the score from which verl's scorer of this source counts as correct. A `right_at` other than 1 wins."""
    return _VERLS_RIGHT_AT.get(str(data_source), right_at) if right_at == 1 else right_at


def _is_verls_scorer(scorer: Callable[..., Any]) -> bool:
    return getattr(scorer, "__module__", None) == "verl.utils.reward_score"


def sandbox_arguments(
    scorer: Callable[..., Any], data_source: Any, service: Mapping[str, Any], unconfined_code: bool
) -> dict[str, Any]:
    """Returns the keyword arguments that point verl's own scorer to SandboxFusion, or none for other scorers.

    Refuses a source that verl's scorer would run unconfined.
    """
    if not _is_verls_scorer(scorer):
        return {}
    url = service.get("url")
    if not unconfined_code:
        require_confined(data_source, bool(url))
    if not (url and data_source in _VERLS_CODE_SOURCES):
        return {}
    from verl_brorl.rewards.sandbox import fusion

    return {
        "sandbox_fusion_url": fusion.run_code_url(url),
        "concurrent_semaphore": fusion.slots(url, service.get("max_concurrent", 64)),
        "memory_limit_mb": service.get("memory_limit_mb", VERLS_MEMORY_MB),
    }


def call_scorer(
    scorer: Callable[..., Any],
    right_at: float,
    data_source: Any,
    solution_str: str,
    ground_truth: Any,
    extra_info: Any,
    **kwargs: Any,
) -> tuple[float, float]:
    """Calls a scorer, and returns its score and 1.0 or 0.0 for correct or not.

    Its other keys are dropped, since verl needs the same ones from every row of a batch.
    """
    result = scorer(
        data_source=data_source, solution_str=solution_str, ground_truth=ground_truth, extra_info=extra_info, **kwargs
    )
    if inspect.iscoroutine(result):
        result = asyncio.run(result)
    fields: Any = result if isinstance(result, Mapping) else {"score": result}
    try:
        score, acc = float(fields["score"]), fields.get("acc")
        acc = score if acc is None else float(acc)
    except (KeyError, TypeError, ValueError):
        score = acc = math.nan
    if not (math.isfinite(score) and math.isfinite(acc)):
        raise UsageError(
            f"the scorer of {data_source!r} returned {result!r}; it must return a finite number, "
            "or a dict with one under 'score'"
        )
    if _is_verls_scorer(scorer):
        right_at = verls_right_at(data_source, right_at)
    return score, float(is_right(score, acc, right_at))
