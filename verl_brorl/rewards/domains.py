"""The table of domains."""

import re
from fnmatch import fnmatchcase
from typing import Any

from verl_brorl.errors import UsageError
from verl_brorl.rewards.code.reward import CODE
from verl_brorl.rewards.gym.reward import GYM
from verl_brorl.rewards.math.reward import MATH
from verl_brorl.rewards.spec import RewardSpec

# A later entry wins, so math takes every row that no other domain claims.
DOMAINS: list[RewardSpec] = [MATH, CODE, GYM]
# Tests in forms that the code reward does not read: assertions as text, or JSON with other keys.
_FOREIGN_TESTS = re.compile(
    r"\s*(?:[\[{]\s*){1,2}.\w*(?:input|output|test|assert|functional)\w*.\s*:"
    r"|(?:.*?(?:\n|\\n))?(?:\s|\\[nrt]|[\[\"'])*+(?:assert[ (]|self\.assert)|.*def (?:check|test\w*)\(",
    re.S,
)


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
