"""verl's FSDP2 engine over gloo. As `model.external_lib`, verl imports this in each process that reads the model."""

import dataclasses
import os

import torch
from verl.utils.distributed import initialize_global_process_group_ray
from verl.workers.engine import EngineRegistry
from verl.workers.engine.fsdp import FSDPEngineWithLMHead

import verl_brorl.cpu.replica  # noqa: F401  (registers the rollout server)
from verl_brorl.cpu.platform import share_cores


@EngineRegistry.register(model_type="language_model", backend="fsdp2", device="cpu")
class CpuEngine(FSDPEngineWithLMHead):
    def _build_module(self) -> torch.nn.Module:
        if "attn_implementation" not in self.model_config.override_config:
            self.model_config.hf_config._attn_implementation = "sdpa"  # verl's default is flash-attn
        module = super()._build_module()
        share_cores(module, torch.distributed.get_world_size())
        return module

    def _build_fsdp_module(self, module: torch.nn.Module) -> torch.nn.Module:
        configured = self.engine_config  # type: ignore[has-type]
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


# Only verl's workers have this variable. Left to itself verl would ask for the backend "cpu:gloo,cpu:gloo".
if "WG_PREFIX" in os.environ:
    initialize_global_process_group_ray(backend="gloo")
