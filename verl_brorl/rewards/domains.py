"""The table of domains."""

from fnmatch import fnmatchcase
from typing import Any

from verl_brorl.rewards.math.reward import MATH
from verl_brorl.rewards.spec import RewardSpec

# By the name that `prepare` writes as a row's `ability`. A later entry wins, so math takes all that no other claims.
DOMAINS: dict[str, RewardSpec] = {"math": MATH}


def domain_of(data_source: Any) -> str:
    return next(
        name
        for name, spec in reversed(DOMAINS.items())
        if any(fnmatchcase(str(data_source), pattern) for pattern in spec.data_sources)
    )


def spec_of(data_source: Any) -> RewardSpec:
    return DOMAINS[domain_of(data_source)]
