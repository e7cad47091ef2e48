"""The old and the reference's log-probability passes, which the ranks run without sending a token to the driver."""

from collections.abc import Callable, Sequence
from typing import Any

from omegaconf import DictConfig

from verl_brorl.config.derived import micro_batch_group
from verl_brorl.rows import TrainRow
from verl_brorl.training.driver.group_placement import partition_groups
from verl_brorl.training.driver.step_log import Tally
from verl_brorl.training.ranks.passes import OldPass, Pass, PassStats, ReferencePass
from verl_brorl.training.ranks.shared_prompts import SHARE_PROMPTS

Metrics = dict[str, Any]


class LogProbPasses:
    def __init__(
        self, config: DictConfig, actor: Any, reference: Any, ranks_of: Callable[[Any, str], list[int]], tally: Tally
    ) -> None:
        """`reference` is None where there is none, and under LoRA, where it is the actor without its adapter."""
        self._config, self._reference, self._ranks_of = config, reference, ranks_of
        self._actor, self._tally = actor, tally
        self.correction = config.algorithm.get("rollout_correction") or {}
        self.skips_old_pass = bool(self.correction.get("bypass_mode"))
        self.old_field = "rollout_log_probs" if self.skips_old_pass else "old_log_probs"
        self._shares_prompts = config.brorl.share_prompts

    def data_parallel_ranks(self, role: str) -> list[int]:
        """Returns the data-parallel rank of each worker of the actor, or of the reference."""
        if role == "ref" and self._reference is not None:
            return self._ranks_of(self._reference, "ref")
        return self._ranks_of(self._actor, "actor")

    def data_parallel_size(self, role: str) -> int:
        return max(self.data_parallel_ranks(role)) + 1

    def count_tokens(self, name: str, rows: Sequence[TrainRow], workers: Any, epochs: int = 1) -> None:
        """Adds a finished pass's tokens to the step's count, less those that prompt sharing saved."""
        self._tally.add(name, rows, epochs)
        if self._shares_prompts and rows:
            self._tally.tokens[name] -= sum(workers.take_saved_tokens())

    def run_old_pass(
        self, rows: Sequence[TrainRow], sampled: Sequence[TrainRow], metrics: Metrics, correction: dict | None = None
    ) -> PassStats:
        """Has the ranks compute and store the `old_log_probs` of `rows`, and estimates the entropy of all `sampled`."""
        actor, on_policy = self._config.actor_rollout_ref.actor, [row for row in sampled if row.policy_tokens]
        aggregation = {
            "loss_agg_mode": actor.loss_agg_mode,
            "batch_num_tokens": sum(row.group_weight * row.policy_tokens for row in on_policy) or 1,
            "global_batch_size": sum(row.group_weight for row in on_policy) or 1,
            "loss_scale_factor": actor.loss_scale_factor or max(row.response_len for row in sampled),
        }
        options = {"calculate_entropy": True}
        stats = self._run(OldPass, rows, "actor", options, entropy_aggregation=aggregation, correction=correction)
        self.count_tokens("old_log_probs", rows, self._actor)
        self._tally.entropy += stats.token_entropy
        if rows:
            metrics |= {"actor/entropy": stats.entropy} | stats.agreement.metrics()
        return stats

    def run_reference_pass(self, rows: Sequence[TrainRow], kl_penalty: str | None = None) -> PassStats:
        """Has the ranks compute and store the `ref_log_prob` of `rows`."""
        role, options = ("actor", {"no_lora_adapter": True}) if self._reference is None else ("ref", {})
        options |= {"calculate_entropy": False}
        stats = self._run(ReferencePass, rows, role, options, kl_penalty=kl_penalty, old_field=self.old_field)
        self.count_tokens("reference", rows, self._actor if self._reference is None else self._reference)
        return stats

    def _run(self, kind: type[Pass], rows: Sequence[TrainRow], role: str, options: dict, **fields: Any) -> PassStats:
        """Runs a forward pass over the rows on all ranks of a role, and returns their summed statistics."""
        stats, ranks, config = PassStats(), self.data_parallel_size(role), self._config.actor_rollout_ref
        if not rows:
            return stats
        node = config.ref if role == "ref" else config.rollout
        work = kind(
            self._order_by_rank(rows, ranks),
            self.data_parallel_ranks(role),
            options | {"temperature": config.rollout.temperature, SHARE_PROMPTS: self._shares_prompts},
            micro_batch_size=None if node.log_prob_use_dynamic_bsz else node.log_prob_micro_batch_size_per_gpu,
            group=micro_batch_group(self._config),
            **fields,
        )
        run = self._reference.run_reference_pass if role == "ref" else self._actor.run_actor_pass
        for rank_stats in run(work):
            stats.add(rank_stats)
        return stats

    def _order_by_rank(self, rows: Sequence[TrainRow], ranks: int) -> list[TrainRow]:
        """Balances the rows over the ranks, and returns the first rank's rows, then the second's, and so on."""
        if self._shares_prompts:
            return [rows[index] for partition in partition_groups(rows, ranks) for index in partition]
        by_length = sorted(rows, key=lambda row: row.seq_len)
        return [row for rank in range(ranks) for row in by_length[rank::ranks]]
