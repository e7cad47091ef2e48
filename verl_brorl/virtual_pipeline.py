"""Megatron's virtual pipeline runs micro-batches in groups, and fails on a pass that ends with part of a group."""

import math
from collections.abc import Iterator
from typing import Any

from omegaconf import DictConfig

from verl_brorl.config import stock_path_cause

_GROUP_KEY = "microbatch_group_size_per_vp_stage"


def _engines(config: DictConfig) -> dict[str, DictConfig]:
    """The Megatron settings of each role that has virtual stages."""
    engines: dict[str, Any] = {role: config.actor_rollout_ref[role].get("megatron") or {} for role in ("actor", "ref")}
    return {role: node for role, node in engines.items() if (node.get("virtual_pipeline_model_parallel_size") or 1) > 1}


def _group(engine: DictConfig) -> int:
    return engine.override_transformer_config.get(_GROUP_KEY) or engine.pipeline_model_parallel_size


def micro_batch_group(config: DictConfig) -> int:
    """Every pass needs a multiple of this many micro-batches on each rank. It is 1 without virtual stages.

    One number serves the actor and the reference, because Megatron keeps one parallel layout for a process.
    """
    return math.lcm(*map(_group, _engines(config).values()))


def pipeline_problems(config: DictConfig) -> Iterator[str]:
    engines = _engines(config)
    for role, engine in engines.items():
        if _group(engine) < engine.pipeline_model_parallel_size:
            yield (
                f"actor_rollout_ref.{role}.megatron.override_transformer_config.{_GROUP_KEY}={_group(engine)} is less "
                f"than pipeline_model_parallel_size={engine.pipeline_model_parallel_size}. Raise it, or remove it."
            )
    if "actor" in engines and (cause := stock_path_cause(config)):
        yield from _stock_mini_batch(config, engines["actor"], cause)


def _stock_mini_batch(config: DictConfig, engine: DictConfig, cause: str) -> Iterator[str]:
    """The plugin's own stages pad each mini-batch to whole groups. verl's do not."""
    actor, n = config.actor_rollout_ref.actor, config.actor_rollout_ref.rollout.n
    replica = engine.tensor_model_parallel_size * engine.pipeline_model_parallel_size * engine.context_parallel_size
    ranks = max(1, config.trainer.nnodes * config.trainer.n_gpus_per_node // replica)
    micro_batch = 1 if actor.use_dynamic_bsz else actor.ppo_micro_batch_size_per_gpu or 1
    rows, multiple = actor.ppo_mini_batch_size * n, ranks * micro_batch * _group(engine)
    # With dynamic sizes, verl can pack any larger number of rows into whole groups, if they are short enough.
    if rows < multiple or (rows % multiple and not actor.use_dynamic_bsz):
        yield (
            f"{cause} needs verl's own stages, which do not pad a mini-batch for Megatron's virtual pipeline. Make "
            f"actor_rollout_ref.actor.ppo_mini_batch_size x actor_rollout_ref.rollout.n, now {rows}, a multiple of "
            f"{multiple}, or set actor_rollout_ref.actor.megatron.virtual_pipeline_model_parallel_size=null."
        )
