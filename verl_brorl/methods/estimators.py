"""The estimators that give all tokens of a row one advantage, from rewards and lengths alone.

verl's registrations, the choice of the stages and the refusals all derive from this table.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from verl_brorl import core
from verl_brorl.errors import UsageError
from verl_brorl.rewards.spec import is_right

_WHITENING_EPSILON = 1e-8  # verl's, under the square root
_DEFAULT_K = 4


@dataclass(frozen=True)
class Scores:
    """What an estimator sees of a batch. Each tensor has one entry a rollout or expert."""

    rewards: Tensor
    groups: Tensor  # numbers the prompts from 0
    weights: Tensor  # 1, except under brorl.expert.share
    tokens: Tensor
    options: Mapping[str, Any]  # verl's `algorithm` node, and brorl.expert's divide_by_std if there is a recipe
    is_masked: Tensor | None = None  # under verl's own stages, the rows that it has emptied: padding and rejected ones
    is_right: Tensor | None = None  # by the reward function's `acc`, which verl's own stages do not pass on

    def centered(self) -> Tensor:
        """Returns each reward less its group's weighted mean."""
        return core.centered_rewards(self.rewards, self.groups, self.weights)


@dataclass(frozen=True)
class Estimator:
    """An advantage estimator, with what it reads and needs."""

    function: Callable[[Scores], Tensor] | None  # None: verl's own, which runs on rows of one token
    counts_each_output: bool = False  # of a rollout that has several, as verl's own estimators do
    reads_weights: bool = False
    reads_tokens: bool = False
    needs_two_rollouts: bool = False  # it gives a group of one nothing to learn
    needs_plain_rewards: bool = False  # it cannot take the length term or a KL penalty
    explores: bool = False  # it turns on brorl.expert's gamma and divide_by_std


def _brorl_advantages(scores: Scores) -> Tensor:
    """Returns the reward minus the group's mean, normalised over the batch."""
    weights = scores.weights if scores.is_masked is None else scores.weights * ~scores.is_masked
    return core.batch_normalized(scores.centered(), weights).nan_to_num()


def _exploration_advantages(scores: Scores) -> Tensor:
    """Returns the reward minus the group's mean, divided by the group's deviation under `divide_by_std`.

    The exploration weight on expert tokens needs the current policy, so the loss applies it.
    """
    centered = scores.centered()
    if scores.options.get("divide_by_std"):
        return centered / (core.group_std(centered, scores.groups, scores.weights) + core.advantages.EPSILON)
    return centered


def _maxrl_advantages(scores: Scores) -> Tensor:
    """Returns MaxRL's advantages, under which a rare success counts as much as a common one.

    Rewards also rank the right rows among themselves, and the wrong ones.
    """
    return core.graded_maxrl_advantages(_correctness_mask(scores), scores.rewards, scores.groups, scores.weights)


def _correctness_mask(scores: Scores) -> Tensor:
    """Returns which rows are right: by the reward function's verdict, or else by the reward reaching `right_at`."""
    if scores.is_right is not None:
        return scores.is_right
    if scores.options.get("use_kl_in_reward"):
        raise UsageError(
            "algorithm.use_kl_in_reward hides which rewards are right from this estimator. Turn it off, or use KL as "
            "a loss with actor_rollout_ref.actor.use_kl_loss=true."
        )
    right_at = scores.options.get("right_at", 1.0)
    return scores.rewards.new_tensor([is_right(reward, None, right_at) for reward in scores.rewards.tolist()]).bool()


def checked_k_for_pass_at_k(algorithm: Mapping[str, Any], n: int) -> int:
    """Returns the k of the pass@k estimator, and raises a UsageError unless it is whole and from 1 to below n."""
    k = algorithm.get("pass_at_k", _DEFAULT_K)
    if not (type(k) is int and 1 <= k < n):
        raise UsageError(
            f"algorithm.adv_estimator=pass_at_k needs a whole k from 1 to below actor_rollout_ref.rollout.n={n}, and k "
            f"is {k}. Raise n, or set +algorithm.pass_at_k."
        )
    return k


def _pass_at_k_advantages(scores: Scores) -> Tensor:
    """Returns what each row adds to the chance that k rows of its group hold a right one."""
    if scores.is_right is not None:  # the plugin's stages, whose launch has compared k with n
        return core.pass_at_k_advantages(scores.is_right, scores.groups, scores.options.get("pass_at_k", _DEFAULT_K))
    k = checked_k_for_pass_at_k(scores.options, int(torch.bincount(scores.groups).max()))
    return core.pass_at_k_advantages(_correctness_mask(scores), scores.groups, k)


def _centered_as_in_verl(scores: Scores, weights: Tensor) -> Tensor:
    """Returns the reward minus the group's weighted mean. As in verl, a group of one row has a baseline of 0."""
    centered = core.centered_rewards(scores.rewards, scores.groups, weights).nan_to_num()
    return torch.where(torch.bincount(scores.groups)[scores.groups] > 1, centered, scores.rewards)


def _opo_advantages(scores: Scores) -> Tensor:
    """Returns the reward minus the group's mean, which is weighted by the responses' lengths."""
    return _centered_as_in_verl(scores, scores.tokens)


def _reinforce_plus_plus_baseline(scores: Scores) -> Tensor:
    """Returns the reward minus the group's mean, whitened over the batch's tokens."""
    batch = torch.zeros_like(scores.groups)
    centered = core.centered_rewards(_centered_as_in_verl(scores, scores.weights), batch, scores.tokens)
    return centered / (core.group_std(centered, batch, scores.tokens).square() + _WHITENING_EPSILON).sqrt()


ESTIMATORS: dict[str, Estimator] = {
    "brorl": Estimator(_brorl_advantages, reads_weights=True, needs_two_rollouts=True),
    "exploration": Estimator(_exploration_advantages, reads_weights=True, needs_two_rollouts=True, explores=True),
    "maxrl": Estimator(_maxrl_advantages, reads_weights=True, needs_two_rollouts=True),
    "pass_at_k": Estimator(_pass_at_k_advantages, needs_two_rollouts=True, needs_plain_rewards=True),
    # verl's own functions for these two count tokens, which rows of one token would hide from them.
    "opo": Estimator(_opo_advantages, counts_each_output=True, reads_tokens=True),
    "reinforce_plus_plus_baseline": Estimator(
        _reinforce_plus_plus_baseline, counts_each_output=True, reads_tokens=True
    ),
    **dict.fromkeys(("grpo", "grpo_vectorized", "rloo", "gpg"), Estimator(None, counts_each_output=True)),
    **dict.fromkeys(
        ("grpo_passk", "rloo_vectorized"), Estimator(None, counts_each_output=True, needs_two_rollouts=True)
    ),
}


def group_numbers(uids: Any) -> Tensor:
    """Returns each row's group as an index from 0, given each row's uid."""
    return torch.from_numpy(np.unique(uids, return_inverse=True)[1])
