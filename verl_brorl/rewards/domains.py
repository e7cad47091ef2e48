"""The table of domains."""

from fnmatch import fnmatchcase
from typing import Any

from verl_brorl.rewards.math.reward import MATH
from verl_brorl.rewards.spec import RewardSpec

# A later entry wins, so math takes every data source that no other domain claims.
DOMAINS: list[RewardSpec] = [MATH]


def spec_of(data_source: Any) -> RewardSpec:
    return next(spec for spec in reversed(DOMAINS) for name in spec.data_sources if fnmatchcase(str(data_source), name))
