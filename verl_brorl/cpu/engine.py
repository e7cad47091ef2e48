"""verl's FSDP engines on gloo. As `model.external_lib`, verl imports this in each process that reads the model."""

import dataclasses
import os

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, StateDictType
from transformers import AutoModelForTokenClassification
from verl.models.transformers.monkey_patch import apply_monkey_patch
from verl.utils.distributed import initialize_global_process_group_ray
from verl.utils.fsdp_utils import get_fsdp_wrap_policy
from verl.utils.torch_dtypes import PrecisionType
from verl.workers.config import HFModelConfig
from verl.workers.engine import EngineRegistry
from verl.workers.engine.fsdp import FSDPEngineWithLMHead
from verl.workers.engine.fsdp.transformer_impl import FSDPEngineWithValueHead
from verl.workers.engine.fsdp.utils import get_sharding_strategy

import verl_brorl.cpu.replica  # noqa: F401  (registers the rollout server)
from verl_brorl.cpu.platform import share_cores


@EngineRegistry.register(model_type="language_model", backend=["fsdp", "fsdp2"], device="cpu")
class CpuEngine(FSDPEngineWithLMHead):
    def _build_module(self) -> torch.nn.Module:
        """Loads the model without flash-attn, and gives this process its share of the CPU cores."""
        if "attn_implementation" not in self.model_config.override_config:
            self.model_config.hf_config._attn_implementation = None  # sdpa where there is one, not verl's flash-attn
        module = super()._build_module()
        share_cores(module, dist.get_world_size())
        return module

    def _build_fsdp_module(self, module: torch.nn.Module) -> torch.nn.Module:
        """Wraps the model in FSDP or FSDP2, without the options that need an accelerator."""
        configured = self.engine_config  # type: ignore[has-type]
        if configured.strategy == "fsdp":
            return self._wrap_in_fsdp1(module)
        # A forward-only model would be offloaded to pinned memory, which needs an accelerator.
        self.engine_config = dataclasses.replace(
            configured,
            forward_only=False,
            offload_policy=False,
            mixed_precision=configured.mixed_precision or {"param_dtype": configured.dtype},
        )
        try:
            return super()._build_fsdp_module(module)
        finally:
            self.engine_config = configured

    def _wrap_in_fsdp1(self, module: torch.nn.Module) -> torch.nn.Module:
        """Broadcasts the first rank's weights and wraps the model in FSDP, which cannot broadcast them on a CPU."""
        weights = [module.state_dict()]
        dist.broadcast_object_list(weights)
        module.load_state_dict(weights[0], assign=any(parameter.is_meta for parameter in module.parameters()))
        config = self.engine_config
        dtype = PrecisionType.to_dtype((config.mixed_precision or {}).get("param_dtype", config.dtype))
        self._autocast_dtype, self.scaler = dtype, None
        module = FullyShardedDataParallel(
            module,
            auto_wrap_policy=get_fsdp_wrap_policy(module, config.wrap_policy, self.model_config.lora_rank > 0),
            sharding_strategy=get_sharding_strategy(self.device_mesh, config.reshard_after_forward),
            mixed_precision=MixedPrecision(dtype, reduce_dtype=torch.float32, buffer_dtype=torch.float32),
            device_id=torch.device("cpu"),
            device_mesh=self.device_mesh,
            use_orig_params=config.use_orig_params,
        )
        sharded = dist.get_world_size() > 1
        kind = StateDictType.SHARDED_STATE_DICT if sharded else StateDictType.FULL_STATE_DICT
        FullyShardedDataParallel.set_state_dict_type(module, kind)
        return module


# Only verl's workers have this variable. Left to itself verl would ask for the backend "cpu:gloo,cpu:gloo".
if "WG_PREFIX" in os.environ:
    initialize_global_process_group_ray(backend="gloo")


# verl's critic over gloo.


class CriticModelConfig(HFModelConfig):
    """A worker imports this module as it unpickles this class, which is before it starts its critic.

    `critic.model.external_lib` would not do: verl imports that in the driver only.
    """


@EngineRegistry.register(model_type="value_model", backend=["fsdp", "fsdp2"], device="cpu")
class CpuCritic(CpuEngine, FSDPEngineWithValueHead):
    def _build_module(self) -> torch.nn.Module:
        """Loads the critic with a value head. verl's loader would ask for flash-attn whatever the config says."""
        model = self.model_config
        # One value a token, and no dropout, which would make the update's values differ from those of the pass before.
        model.hf_config.update({"num_labels": 1, "classifier_dropout": 0.0, "hidden_dropout": 0.0})
        module = AutoModelForTokenClassification.from_pretrained(
            model.local_path,
            config=model.hf_config,
            dtype=PrecisionType.to_dtype(self.engine_config.model_dtype or "fp32"),
            attn_implementation=model.override_config.get("attn_implementation"),
            trust_remote_code=model.trust_remote_code,
        )
        apply_monkey_patch(module, use_remove_padding=model.use_remove_padding)
        if model.enable_gradient_checkpointing:
            module.gradient_checkpointing_enable({"use_reentrant": False})
        share_cores(module, dist.get_world_size())
        return module
