"""A training run without Ray. Its recipe, plan, record, estimator, draw of rows and expert loss are the package's.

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

from benchmarks.study.sampling import sample
from verl_brorl.config.derived import estimator_of, expert_loss_name, filter_metric
from verl_brorl.config.refusals import check_settings
from verl_brorl.core.losses import estimated_teacher_log_prob
from verl_brorl.methods import EXPERT_LOSSES, ExpertTokens
from verl_brorl.methods.memory import Memory
from verl_brorl.record.successes import Success
from verl_brorl.rollout.group_metrics import is_informative
from verl_brorl.rollout.groups import GroupTracker
from verl_brorl.rollout.jobs import WorkerReport
from verl_brorl.rows import Outcome, StepReport, TrainRow
from verl_brorl.text.prefixes import tokens_before_answer
from verl_brorl.training.driver.update import Update

SUPERVISED_BATCH, SUPERVISED_RATE = 32, 1e-3


@dataclass(slots=True)
class HeldRow(TrainRow):
    """A row with its tokens, as there is no store."""

    tokens: tuple = ()  # the prompt's, the prefix's and its own


@functools.cache
def config_of(arm, task):
    with hydra.initialize_config_module("verl.trainer.config", version_base=None):
        return hydra.compose("ppo_trainer", [f"+recipe=[{arm.recipe},cpu]", *arm.overrides(task)])


class Loop:
    def __init__(self, task, arm, model, problems, rate, seed):
        self.task, self.arm, self.model = task, arm, model
        self.steps = self.rollouts = self.rows = 0
        self.rng, self._config = np.random.default_rng(seed), config_of(arm, task)
        self._settings, self._actor = check_settings(self._config), self._config.actor_rollout_ref.actor
        self._batch_size, self._loss_settings = self._config.data.train_batch_size, OmegaConf.to_container(self._actor)
        self._expert_loss = EXPERT_LOSSES[expert_loss_name(self._config, self._settings)]
        assert not (self._settings.expert.own and self._expert_loss.reads_teacher), "the loop keeps no probabilities"
        self._gamma = self._settings.expert.gamma * estimator_of(self._config).explores
        if arm.supervised_passes:
            self.rows = arm.supervised_passes * task.pool
            task.train_supervised(model, problems, self.rows // SUPERVISED_BATCH, SUPERVISED_BATCH, SUPERVISED_RATE)
        self._reference = copy.deepcopy(model) if self._actor.use_kl_loss else None
        decay = self._actor.optim.weight_decay
        self._optimizer = torch.optim.AdamW(model.parameters(), rate, weight_decay=decay, fused=True)
        self._jobs, self._uids = [], map(str, count())
        self._tracker = GroupTracker(self._settings, arm.n, 1, self._jobs.extend)
        self._memory = self._tracker.memory = Memory(self._settings, seed)
        prompts = ({"raw_prompt": [each.prompt], "problem": each, "target": each.trace} for each in problems)
        self._prompts = filter(self._memory.draws, prompts) if self._settings.skips else prompts
        self._prompt_ids, self._before_answer = functools.cache(task.prompt_ids), functools.cache(self._before_answer)

    @property
    def cost(self):
        return self.rollouts + self.rows

    def step(self, budget=np.inf):
        """Dynamic sampling pays for no group after the one that completes its batch, and gives up at the budget."""
        filters, judged, kept = filter_metric(self._config), [], []
        while len(kept) < self._batch_size:
            if self.cost >= budget:
                return
            for group in self._new_groups():
                if len(kept) < self._batch_size:
                    judged.append(group)
                    kept += [group] * (not filters or is_informative(group.outcome.rows))
                    self.rollouts += len(group.outcome.rollouts) + len(group.outcome.prefixed)
        self._tracker.plan.observe(judged)
        self._memory.remember(self.steps + 1, judged, StepReport({}, None, 0, 0))
        if (every := self._settings.reference_reset_every) and self.steps % every == 0:
            self._reference.load_state_dict(self.model.state_dict())
        update = Update([row for group in kept for row in group.outcome.rows], self._config, self._settings)
        update.split([1] * self.task.mini_batches, 1, self.rng)
        update.assign_advantages()
        for batch in [self._merged(rows, is_first=not number) for number, rows in enumerate(update.mini_batches)]:
            self._loss(**batch).backward()
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), self._actor.optim.clip_grad)
            self._optimizer.step()
            self._optimizer.zero_grad()
        self.rows += sum(map(len, update.mini_batches))
        self.steps += 1

    def _new_groups(self):
        prompts = islice(self._prompts, self._batch_size)
        self._tracker.open(prompt | {"uid": next(self._uids), "global_steps": 0} for prompt in prompts)
        while jobs := self._jobs[:]:
            self._jobs.clear()
            for job in jobs:
                job.prefix = self._prefix(job) if job.prefix_share else ()
            wanted = [job for job in jobs if not job.experts_only and (job.prefix or not job.prefix_share)]
            starts = [self._prompt_ids(job.prompt["problem"]) + job.prefix for job in wanted]
            counts = [len(job.rollouts) - job.expert_places for job in wanted]
            limits = [self.task.response_limit - len(job.prefix) for job in wanted]
            responses = sample(self.model, self.task, starts, counts, self.rng, limits) if wanted else []
            found = dict(zip(map(id, wanted), responses, strict=True))
            outcomes = [(job.uid, self._outcome(job, found.get(id(job), {}))) for job in jobs]
            self._tracker.record(WorkerReport(outcomes, sum(counts)), lambda ended: None)
        return [self._tracker.groups.pop(uid) for uid in list(self._tracker.groups)]

    def _trace(self, job):
        if job.expert_cell:
            return self.task.trace_ids(job.prompt["problem"])
        return tuple(job.own_success.token_ids.tolist())

    def _prefix(self, job):
        """No task here pays for the start of a trace."""
        trace = self._trace(job)[:-1]
        longest = min(len(trace) - 1, self._before_answer(trace, job.prompt["problem"].gold))
        return trace[: min(max(1, int(job.prefix_share * len(trace))), longest)]

    def _before_answer(self, trace, gold):
        return tokens_before_answer(self.task.tokenizer, trace, gold)

    def _outcome(self, job, responses):
        problem, numbers, outcome = job.prompt["problem"], iter(job.rollouts), Outcome()
        prompt, held, right = self._prompt_ids(problem), len(job.prefix), []
        experts = [(self._trace(job), job.expert_places, True)] if job.expert_places else []
        for own, times, is_expert in [*experts, *((own, times, False) for own, times in responses.items())]:
            reward, sizes = self.task.reward(problem, job.prefix + own), (len(prompt), held + len(own), len(own))
            for number in islice(numbers, times):
                row = HeldRow(job.uid, number, 0, *sizes, 2, 0, 0, 0, tokens=(prompt, job.prefix, own))
                row.correct, row.is_expert, row.is_later, row.prefix_len = (
                    reward["acc"] == 1,
                    is_expert,
                    job.is_later,
                    held,
                )
                row.score = row.reward = reward["score"]
                row.filter_value, row.policy_tokens = reward["acc"], len(own) * (not is_expert)
                outcome.rows.append(row)
                right += [row] * (row.correct and not (is_expert or held))
        if held:
            outcome.prefix_share = held / (len(self._trace(job)) - 1)
        if right and self._settings.expert.own:  # the rows stand by length, so their first would be no fair draw
            row = right[self.rng.integers(len(right))]
            outcome.success = row.number, Success(None, np.array(row.tokens[2]))
        return outcome

    @torch.no_grad()
    def _merged(self, rows, is_first):
        """A mini-batch in which equal rows are one, with their weights added and divided by its denominator."""
        actor, weights = self._loss_settings, Counter()
        fixed = self._batch_size * self.arm.n // self.task.mini_batches * (actor["loss_scale_factor"] or 0)
        for row in rows:
            denominator = row.token_denominator if actor["loss_agg_mode"] == "token-mean" else fixed
            weights[row.tokens, row.advantage, row.is_expert] += row.weight / denominator
        tokens, advantages, is_expert = zip(*weights, strict=True)
        responses = self.task.responses(tokens)
        return {
            "responses": responses,
            "weights": responses.spread([*weights.values()]),
            "advantages": responses.spread(advantages),
            "is_expert": responses.spread(is_expert),
            "old": None if is_first else self._log_probs(responses, self.model)[0],
            "reference": self._reference and self._log_probs(responses, self._reference)[0],
        }

    def _log_probs(self, responses, model, with_entropy=False):
        with self.task.precision():
            return responses.log_probs(model, with_entropy)

    def _loss(self, responses, weights, advantages, is_expert, old, reference):
        actor = self._loss_settings
        log_prob, entropy = self._log_probs(responses, self.model, with_entropy=bool(actor["entropy_coeff"]))
        old = log_prob.detach() if old is None else old
        ratio = (log_prob - old).clamp(-20, 20).exp()
        own = -advantages * ratio
        if actor["policy_loss"]["loss_mode"] == "vanilla":
            own = own.maximum(-advantages * ratio.clamp(1 - actor["clip_ratio_low"], 1 + actor["clip_ratio_high"]))
            own = torch.where(advantages < 0, own.minimum(-advantages * actor["clip_ratio_c"]), own)
        if entropy is not None:
            own = own - actor["entropy_coeff"] * entropy
        if reference is not None:
            own = own + actor["kl_loss_coef"] * (log_prob - reference).square() / 2
        if is_expert.any():
            tokens = ExpertTokens(log_prob, old, estimated_teacher_log_prob(old), advantages, self._gamma)
            own = torch.where(is_expert, self._expert_loss.loss(tokens), own)
        return (own * weights).sum()
