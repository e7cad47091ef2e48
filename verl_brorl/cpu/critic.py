"""verl's critic over gloo."""

import torch
import torch.distributed as dist
from transformers import AutoModelForTokenClassification
from verl.models.transformers.monkey_patch import apply_monkey_patch
from verl.utils.torch_dtypes import PrecisionType
from verl.workers.config import HFModelConfig
from verl.workers.engine import EngineRegistry
from verl.workers.engine.fsdp.transformer_impl import FSDPEngineWithValueHead

from verl_brorl.cpu.engine import CpuEngine
from verl_brorl.cpu.platform import share_cores


class CriticModelConfig(HFModelConfig):
    """A worker imports this module as it unpickles this class, which is before it starts its critic.

    `critic.model.external_lib` would not do: verl imports that in the driver only.
    """


@EngineRegistry.register(model_type="value_model", backend=["fsdp", "fsdp2"], device="cpu")
class CpuCritic(CpuEngine, FSDPEngineWithValueHead):
    def _build_module(self) -> torch.nn.Module:
        """verl's loader of critics asks for flash-attn whatever the config says."""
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
