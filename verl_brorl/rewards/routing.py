"""Who judges a row: one of our domains, or a scorer, verl's or the user's, that `reward_kwargs.scorers` names."""

import asyncio
import inspect
import math
import re
import threading
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from cachetools import cached

from verl_brorl.errors import UsageError
from verl_brorl.rewards.code import CODE
from verl_brorl.rewards.gym.reward import GYM
from verl_brorl.rewards.math.reward import MATH
from verl_brorl.rewards.spec import RewardSpec, is_right

# A later entry wins, so math takes every row that no other domain claims.
DOMAINS: list[RewardSpec] = [MATH, CODE, GYM]
# Tests in forms that the code reward does not read: assertions as text, or JSON with other keys.
_FOREIGN_TESTS = re.compile(
    r"\s*(?:[\[{]\s*){1,2}.\w*(?:input|output|test|assert|functional)\w*.\s*:"
    r"|(?:.*?(?:\n|\\n))?(?:\s|\\[nrt]|[\[\"'])*+(?:assert[ (]|self\.assert)|.*def (?:check|test\w*)\(",
    re.S,
)

VERLS_MEMORY_MB = 1024  # its default for reward.sandbox_fusion.memory_limit_mb
_VERLS_CODE_SOURCES = ("apps", "codecontests", "codeforces", "taco")
_VERLS_RIGHT_AT = {"hiyouga/geometry3k": 0.9}  # the last tenth of its score is for the format
_FORMS = "'math', 'code', 'verl', 'path/to/file.py:function' or 'pkg://module:function'"


def spec_of(data_source: Any, gold: Any = None) -> RewardSpec:
    """The form of the gold comes first, so that a mistyped source cannot send a program to the math reward."""
    by_gold = (spec for spec in reversed(DOMAINS) if spec.claims(gold))
    by_name = (spec for spec in reversed(DOMAINS) for name in spec.data_sources if fnmatchcase(str(data_source), name))
    return next(by_gold, None) or next(by_name)


def require_fit(spec: RewardSpec, data_source: Any, gold: Any) -> None:
    """Every response to such a row would score 0, which looks like a hard problem."""
    if spec is MATH and (CODE.claims(gold) or GYM.claims(gold) or _FOREIGN_TESTS.match(str(gold)[:2000])):
        raise UsageError(
            f"a row of {data_source!r} reached the math reward, but its gold is tests or a puzzle. Convert the source "
            "with `verl-brorl prepare`, which reads assertions from a column named test_list, or route it to a scorer "
            "that reads it with reward_kwargs.scorers"
        )


def find_scorer(data_source: Any, scorers: Mapping[str, Any] | None) -> Any:
    """The scorer, or the `RewardSpec`, that the first matching pattern names. None if no pattern matches."""
    if scorers is None:
        return None
    if not isinstance(scorers, Mapping):
        raise UsageError(f"reward_kwargs.scorers must map data sources to {_FORMS}, but is {scorers!r}")
    # All are loaded, so that a mistake shows at the first response and not hours later in validation.
    loaded = {str(pattern): _load(name) if not callable(name) else name for pattern, name in scorers.items()}
    return next((scorer for pattern, scorer in loaded.items() if fnmatchcase(str(data_source), pattern)), None)


@cached({}, key=repr, condition=threading.Condition())
def _load(name: Any) -> Any:
    if spec := next((spec for spec in DOMAINS if spec.name == name), None):
        return spec
    target = "pkg://verl.utils.reward_score:default_compute_score" if name == "verl" else str(name)
    path, _, function = target.rpartition(":")
    if not (path and function.isidentifier()):
        raise UsageError(f"reward_kwargs.scorers names {name!r}, but a scorer is {_FORMS}")

    from verl.utils.import_utils import load_extern_object

    try:
        return load_extern_object(path, function)
    except (ImportError, OSError, AttributeError, RuntimeError) as error:
        raise UsageError(f"cannot load {name!r} of reward_kwargs.scorers: {error}. A scorer is {_FORMS}") from error


def require_confined(data_source: Any, has_service: bool) -> None:
    """Refuses a source whose responses verl's own scorer would run on this machine."""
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
    """The score from which verl's own scorer calls an answer right, unless the user has set another than 1."""
    return _VERLS_RIGHT_AT.get(str(data_source), right_at) if right_at == 1 else right_at


def _is_verls(scorer: Callable[..., Any]) -> bool:
    return getattr(scorer, "__module__", None) == "verl.utils.reward_score"


def sandbox_arguments(
    scorer: Callable[..., Any], data_source: Any, service: Mapping[str, Any], unconfined_code: bool
) -> dict[str, Any]:
    """What verl's own scorer needs to use the service."""
    if not _is_verls(scorer):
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
    """The score, and 1 if it is right. Other keys are dropped: verl needs the same ones from every row of a batch."""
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
    return score, float(is_right(score, acc, verls_right_at(data_source, right_at) if _is_verls(scorer) else right_at))
