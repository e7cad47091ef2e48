"""A training run without Ray. Its settings, groups, record, estimator, draw of rows and expert loss are the package's.

Only the calls of the model and verl's loss on the policy's own tokens are written again here.
"""

import copy
import functools
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import count, islice
from statistics import fmean

import hydra
import numpy as np
import torch
from omegaconf import OmegaConf
from verl.trainer.ppo.core_algos import kl_penalty

from benchmarks.study.replay import Buffer
from benchmarks.study.sampling import sample
from benchmarks.study.trees import Responses
from verl_brorl.config.command import Command
from verl_brorl.config.derived import configured_estimator, expert_loss_name, filter_metric
from verl_brorl.config.refusals import check_settings
from verl_brorl.core.losses import estimated_teacher_log_prob
from verl_brorl.methods import EXPERT_LOSSES, ExpertTokens
from verl_brorl.methods.prompt_tracker import PromptTracker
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
    log_probs: torch.Tensor | None = None  # the old and the reference's, once it is kept for replay


@dataclass
class MiniBatch:
    rows: list[HeldRow]
    tokens: tuple  # of each row that is computed
    responses: Responses
    advantages: torch.Tensor  # these have one value for each token
    is_expert: torch.Tensor
    weights: torch.Tensor
    old: torch.Tensor | None = None
    reference: torch.Tensor | None = None


@functools.cache
def config_of(arm, task):
    with hydra.initialize_config_module("verl.trainer.config", version_base=None):
        config = hydra.compose("ppo_trainer", list(arm.overrides(task)), return_hydra_config=True)
        Command(config).apply()
    return config


class Loop:
    def __init__(self, task, arm, model, problems, rate, seed):
        self.task, self.arm, self.model = task, arm, model
        self.steps = self.rollouts = self.rows = 0
        self.rng, self._config = np.random.default_rng(seed), config_of(arm, task)
        self._settings, self._actor = check_settings(self._config), self._config.actor_rollout_ref.actor
        self._batch_size, self._loss_settings = self._config.data.train_batch_size, OmegaConf.to_container(self._actor)
        self._expert_loss = EXPERT_LOSSES[expert_loss_name(self._config, self._settings)]
        assert not (self._settings.expert.own and self._expert_loss.reads_teacher), "the loop keeps no probabilities"
        self._gamma = self._settings.expert.gamma * configured_estimator(self._config).explores
        if arm.supervised_passes:
            self.rows = arm.supervised_passes * task.pool
            task.train_supervised(model, problems, self.rows // SUPERVISED_BATCH, SUPERVISED_BATCH, SUPERVISED_RATE)
        self._reference = copy.deepcopy(model) if self._actor.use_kl_loss else None
        decay = self._actor.optim.weight_decay
        self._optimizer = torch.optim.AdamW(model.parameters(), rate, weight_decay=decay, fused=True)
        self._jobs, self._uids = [], map(str, count())
        self._tracker = GroupTracker(self._settings, arm.n, 1, self._jobs.extend)
        self._prompt_tracker = self._tracker.prompt_tracker = PromptTracker(self._settings, seed)
        prompts = ({"raw_prompt": [each.prompt], "problem": each, "target": each.trace} for each in problems)
        self._prompts = filter(self._prompt_tracker.should_sample, prompts) if self._settings.skips_prompts else prompts
        groups = max(1, self._actor.ppo_mini_batch_size // 2)  # about as many as a fresh mini-batch has mixed ones
        self._buffer = arm.replay and Buffer(arm.replay, groups, self.rng)
        self._prompt_ids, self._before_answer = functools.cache(task.prompt_ids), functools.cache(self._before_answer)

    @property
    def cost(self):
        return self.rollouts + self.rows

    def step(self, budget=np.inf):
        """Dynamic sampling pays for no group after the one that completes its batch, and gives up at the budget."""
        filters, judged, kept = filter_metric(self._config), [], []
        self._tracker.open(self._tracker.growth.start_retries())
        while (new := sum(not group.is_retry for group in kept)) < self._batch_size:
            if self.cost >= budget:
                return
            for group in self._new_groups():
                if new < self._batch_size:
                    judged.append(group)
                    self.rollouts += len(group.outcome.rollouts) + len(group.outcome.prefixed)
                    if not filters or is_informative(group.outcome.rows):
                        kept.append(group)
                        new += not group.is_retry
        self._tracker.growth.plan_retries(judged, self._batch_size)
        self._prompt_tracker.record_step(self.steps + 1, judged, StepReport({}, None, 0, 0))
        if (every := self._settings.reference_reset_every) and self.steps % every == 0:
            self._reference.load_state_dict(self.model.state_dict())
        self._train(sorted(kept, key=lambda group: group.is_retry))
        self.steps += 1

    def _train(self, groups):
        update = Update([row for group in groups for row in group.outcome.rows], self._config, self._settings)
        update.split([1] * self.task.mini_batches, 1, self.rng)
        update.assign_advantages()
        batches = [self._merged(rows) for rows in update.mini_batches]
        for number, batch in enumerate(batches):
            self._add_log_probs(batch, with_old=number > 0)
        for batch in batches:
            self._update(batch)
        if self._buffer:
            for rows in self._buffer.mini_batches(self._for_replay(groups, batches)):
                self._update(self._replayed(rows))

    def _update(self, batch):
        self._loss(batch).backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), self._actor.optim.clip_grad, foreach=True)
        self._optimizer.step()
        self._optimizer.zero_grad()
        self.rows += len(batch.rows)

    def _for_replay(self, groups, batches):
        """Each trained group's pass rate, and its rows, which now hold their log-probabilities."""
        trained = defaultdict(list)
        for batch in batches:
            lengths = [len(own) for _, _, own in batch.tokens]
            of_tokens = dict(
                zip(batch.tokens, torch.stack([batch.old, batch.reference]).split(lengths, 1), strict=True)
            )
            for row in batch.rows:
                row.log_probs = of_tokens[row.tokens]
                trained[row.uid].append(row)
        rates = {group.uid: fmean(row.correct for row in group.outcome.rollouts) for group in groups}
        return [(rates[uid], rows) for uid, rows in trained.items()]

    def _replayed(self, rows):
        """Equal rows stay apart, since those of different steps have different old probabilities."""
        denominator = sum(row.weight * row.loss_tokens for row in rows)
        batch = self._batch(
            rows, [(row.tokens, row.advantage, row.is_expert, row.weight / denominator) for row in rows]
        )
        batch.old, batch.reference = torch.cat([row.log_probs for row in rows], 1)
        return batch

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
            self._tracker.record(WorkerReport(outcomes), lambda ended: None)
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

    def _merged(self, rows):
        """A mini-batch in which equal rows are one, with their weights added and divided by its denominator."""
        actor, weights = self._loss_settings, Counter()
        fixed = self._batch_size * self.arm.n // self.task.mini_batches * (actor["loss_scale_factor"] or 0)
        for row in rows:
            denominator = row.token_denominator if actor["loss_agg_mode"] == "token-mean" else fixed
            weights[row.tokens, row.advantage, row.is_expert] += row.weight / denominator
        return self._batch(rows, [(*key, weight) for key, weight in weights.items()])

    def _batch(self, rows, computed):
        tokens, *columns = zip(*computed, strict=True)
        responses = self.task.responses(tokens)
        return MiniBatch(rows, tokens, responses, *map(responses.spread, columns))

    @torch.no_grad()
    def _add_log_probs(self, batch, with_old):
        """The first mini-batch gets its old ones from its own update."""
        batch.old = self._log_probs(batch.responses, self.model)[0] if with_old else None
        batch.reference = self._reference and self._log_probs(batch.responses, self._reference)[0]

    def _log_probs(self, responses, model, with_entropy=False):
        with self.task.precision():
            return responses.log_probs(model, with_entropy)

    def _loss(self, batch):
        actor, advantages = self._loss_settings, batch.advantages
        log_prob, entropy = self._log_probs(batch.responses, self.model, with_entropy=bool(actor["entropy_coeff"]))
        old = batch.old = log_prob.detach() if batch.old is None else batch.old
        ratio = (log_prob - old).clamp(-20, 20).exp()
        own = -advantages * ratio
        if actor["policy_loss"]["loss_mode"] == "vanilla":
            own = own.maximum(-advantages * ratio.clamp(1 - actor["clip_ratio_low"], 1 + actor["clip_ratio_high"]))
            own = torch.where(advantages < 0, own.minimum(-advantages * actor["clip_ratio_c"]), own)
        if entropy is not None:
            own = own - actor["entropy_coeff"] * entropy
        if batch.reference is not None:
            own = own + actor["kl_loss_coef"] * kl_penalty(log_prob, batch.reference, actor["kl_loss_type"])
        if batch.is_expert.any():
            tokens = ExpertTokens(log_prob, old, estimated_teacher_log_prob(old), advantages, self._gamma)
            own = torch.where(batch.is_expert, self._expert_loss.loss(tokens), own)
        return (own * batch.weights).sum()
