"""What a method is, as values in four tables. docs/contributing.md shows how to add one. No verl and no Ray here."""

from verl_brorl.methods.choices import PromptChoice, SkipStreaks
from verl_brorl.methods.estimators import ESTIMATORS, Estimator, Scores
from verl_brorl.methods.expert_losses import EXPERT_LOSSES, ExpertLoss, ExpertTokens
from verl_brorl.methods.plans import AdaptivePlan, GroupPlan, Round
from verl_brorl.record.table import PromptHistory

PLANS: dict[str, type[GroupPlan]] = {"default": AdaptivePlan}  # by the value of `brorl.plan`
CHOICES: dict[str, type[PromptChoice]] = {"default": SkipStreaks}  # by the value of `brorl.choice`

__all__ = [
    "CHOICES",
    "ESTIMATORS",
    "EXPERT_LOSSES",
    "PLANS",
    "AdaptivePlan",
    "Estimator",
    "ExpertLoss",
    "ExpertTokens",
    "GroupPlan",
    "PromptChoice",
    "PromptHistory",
    "Round",
    "Scores",
    "SkipStreaks",
]
