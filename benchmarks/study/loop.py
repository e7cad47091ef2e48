"""A training run without Ray. Its recipe, plan, estimator, draw, mini-batches and expert loss are the package's.

Only the calls of the model and verl's loss on the policy's own tokens are written again here.
"""

import copy
import functools
from collections import Counter
from dataclasses import dataclass
from itertools import count, islice

import hydra
import numpy as np
import torch
from omegaconf import OmegaConf

from benchmarks.study.arms import MINI_BATCHES
from benchmarks.study.sampling import sample
from benchmarks.study.task import POOL, joined
from verl_brorl.config.derived import estimator_of, expert_loss_name, filter_metric
from verl_brorl.config.refusals import check_settings
from verl_brorl.core.losses import estimated_teacher_log_prob
from verl_brorl.methods import EXPERT_LOSSES, ExpertTokens
from verl_brorl.rollout.group_metrics import is_informative
from verl_brorl.rollout.groups import GroupTracker
from verl_brorl.rollout.jobs import WorkerReport
from verl_brorl.rows import Outcome, TrainRow
from verl_brorl.training.driver.update import Update

SUPERVISED_BATCH, SUPERVISED_RATE = 32, 1e-3


@dataclass(slots=True)
class HeldRow(TrainRow):
    """A row with its tokens, as there is no store."""

    tokens: tuple = ()  # the prompt's and the response's


@functools.cache
def config_of(arm):
    with hydra.initialize_config_module("verl.trainer.config", version_base=None):
        return hydra.compose("ppo_trainer", [f"+recipe=[{arm.recipe},cpu]", *arm.overrides])


def _log_probs(model, ids):
    """Those of each token after the first, and the whole distributions there."""
    distributions = model(ids[:, :-1], use_cache=False).logits.log_softmax(-1)
    return distributions.gather(-1, ids[:, 1:, None])[..., 0], distributions


class Loop:
    def __init__(self, task, arm, model, problems, rate, seed):
        self.task, self.arm, self.model, self.problems = task, arm, model, problems
        self.steps = self.rollouts = self.rows = 0
        self.rng, self._config = np.random.default_rng(seed), config_of(arm)
        self._settings, self._actor = check_settings(self._config), self._config.actor_rollout_ref.actor
        self._loss_settings = OmegaConf.to_container(self._actor)
        self._expert_loss = EXPERT_LOSSES[expert_loss_name(self._config, self._settings)]
        self._gamma = self._settings.expert.gamma * estimator_of(self._config).explores
        if arm.supervised_passes:
            self.rows = arm.supervised_passes * POOL
            task.train_supervised(model, problems, self.rows // SUPERVISED_BATCH, SUPERVISED_BATCH, SUPERVISED_RATE)
        self._reference = copy.deepcopy(model) if self._actor.use_kl_loss else None
        decay = self._actor.optim.weight_decay
        self._optimizer = torch.optim.AdamW(model.parameters(), rate, weight_decay=decay, fused=True)
        self._jobs, self._uids = [], map(str, count())
        self._book = GroupTracker(self._settings, arm.n, 1, self._jobs.extend)

    @property
    def cost(self):
        return self.rollouts + self.rows

    def step(self, budget=np.inf):
        """Dynamic sampling pays for no group after the one that completes its batch, and gives up at the budget."""
        filters, judged, kept = filter_metric(self._config), [], []
        while len(kept) < self.arm.prompts:
            if self.cost >= budget:
                return
            for group in self._new_groups():
                if len(kept) < self.arm.prompts:
                    judged.append(group)
                    kept += [group] * (not filters or is_informative(group.outcome.rows))
                    self.rollouts += len(group.outcome.rollouts)
        self._book.plan.observe(judged)
        if (every := self._settings.reference_reset_every) and self.steps % every == 0:
            self._reference.load_state_dict(self.model.state_dict())
        update = Update([row for group in kept for row in group.outcome.rows], self._config, self._settings)
        update.split([1] * MINI_BATCHES, 1, self.rng)
        update.assign_advantages()
        for batch in [self._merged(rows) for rows in update.mini_batches]:
            self._loss(**batch).backward()
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), self._actor.optim.clip_grad)
            self._optimizer.step()
            self._optimizer.zero_grad()
        self.rows += sum(map(len, update.mini_batches))
        self.steps += 1

    def _new_groups(self):
        problems = islice(self.problems, self.arm.prompts)
        self._book.open(
            {
                "uid": next(self._uids),
                "raw_prompt": [each.prompt],
                "global_steps": 0,
                "problem": each,
                "target": each.trace,
            }
            for each in problems
        )
        while jobs := self._jobs[:]:
            self._jobs.clear()
            counts = [len(job.rollouts) - job.expert_places for job in jobs]
            found = sample(self.model, self.task, [job.prompt["problem"] for job in jobs], counts, self.rng)
            outcomes = [(job.uid, self._outcome(job, responses)) for job, responses in zip(jobs, found, strict=True)]
            self._book.record(WorkerReport(outcomes, sum(counts)), lambda ended: None)
        return [self._book.groups.pop(uid) for uid in list(self._book.groups)]

    def _outcome(self, job, responses):
        problem, numbers, rows = job.prompt["problem"], iter(job.rollouts), []
        prompt, kinds = (
            self.task.prompt_ids(problem),
            [(response, times, False) for response, times in responses.items()],
        )
        for response, times, is_expert in [(self.task.trace_ids(problem), job.expert_places, True), *kinds]:
            right, length = self.task.is_right(problem, response), len(response)
            for number in islice(numbers, times):
                row = HeldRow(job.uid, number, 0, len(prompt), length, length, 2, 0, 0, 0, tokens=(prompt, response))
                row.correct, row.is_expert, row.is_later = right, is_expert, job.is_later
                row.reward = row.filter_value = float(right)
                rows.append(row)
        return Outcome(rows)

    @torch.no_grad()
    def _merged(self, rows):
        """A mini-batch in which equal rows are one, with their weights added and divided by its denominator."""
        actor, weights = self._loss_settings, Counter()
        fixed = self.arm.prompts * self.arm.n // MINI_BATCHES * (actor["loss_scale_factor"] or 0)
        for row in rows:
            denominator = row.token_denominator if actor["loss_agg_mode"] == "token-mean" else fixed
            weights[row.tokens, row.advantage, row.is_expert] += row.weight / denominator
        tokens, advantages, is_expert = zip(*weights, strict=True)
        ids, mask = joined(tokens)
        return {
            "ids": ids,
            "weights": mask[:, 1:] * torch.tensor([*weights.values()])[:, None],
            "advantages": torch.tensor(advantages)[:, None],
            "is_expert": torch.tensor(is_expert)[:, None],
            "old": _log_probs(self.model, ids)[0],
            "reference": self._reference and _log_probs(self._reference, ids)[0],
        }

    def _loss(self, ids, weights, advantages, is_expert, old, reference):
        actor, (log_prob, distributions) = self._loss_settings, _log_probs(self.model, ids)
        ratio = (log_prob - old).clamp(-20, 20).exp()
        own = -advantages * ratio
        if actor["policy_loss"]["loss_mode"] == "vanilla":
            own = own.maximum(-advantages * ratio.clamp(1 - actor["clip_ratio_low"], 1 + actor["clip_ratio_high"]))
            own = torch.where(advantages < 0, own.minimum(-advantages * actor["clip_ratio_c"]), own)
        if actor["entropy_coeff"]:
            own = own + actor["entropy_coeff"] * (distributions.exp() * distributions).sum(-1)
        if reference is not None:
            own = own + actor["kl_loss_coef"] * (log_prob - reference).square() / 2
        if is_expert.any():
            tokens = ExpertTokens(log_prob, old, estimated_teacher_log_prob(old), advantages, self._gamma)
            own = torch.where(is_expert, self._expert_loss.loss(tokens), own)
        return (own * weights).sum()
