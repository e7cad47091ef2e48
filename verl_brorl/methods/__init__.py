"""What a method is, as values in three tables. docs/contributing.md shows how to add one. No verl and no Ray here."""

from verl_brorl.methods.estimators import ESTIMATORS, Estimator, Scores
from verl_brorl.methods.expert_losses import EXPERT_LOSSES, ExpertLoss, ExpertTokens
from verl_brorl.methods.plans import AdaptivePlan, GroupPlan, Round

PLANS: dict[str, type[GroupPlan]] = {"default": AdaptivePlan}  # by the value of `brorl.plan`

__all__ = [
    "ESTIMATORS",
    "EXPERT_LOSSES",
    "PLANS",
    "AdaptivePlan",
    "Estimator",
    "ExpertLoss",
    "ExpertTokens",
    "GroupPlan",
    "Round",
    "Scores",
]
