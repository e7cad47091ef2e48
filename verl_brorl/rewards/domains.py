"""The table of reward domains. Routing, problem ids, a launch's checks, `prepare` and `check` all read it."""

from verl_brorl.rewards.code import CODE
from verl_brorl.rewards.gym.reward import GYM
from verl_brorl.rewards.math.reward import MATH
from verl_brorl.rewards.spec import RewardSpec

# A later entry wins. The first matches every data source, so it takes the rows that no other domain claims.
DOMAINS: list[RewardSpec] = [MATH, CODE, GYM]
DEFAULT_DOMAIN = DOMAINS[0]
