"""From the config of a command for GPUs to that of its miniature. It lists what it has shrunk or replaced."""

import copy
import os
from importlib import resources
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from verl_brorl.config.derived import load_settings, uses_lora
from verl_brorl.config.recipes import RECIPES, flattened
from verl_brorl.config.refusals import check_settings
from verl_brorl.config.summary import format_flag_value
from verl_brorl.errors import UsageError
from verl_brorl.methods.growth import SMALLEST_RETRY

PROMPTS, TOKENS = 4, 12  # a step's prompts, and the tokens of one turn
MANAGER_VARIABLE = "BRORL_REHEARSAL_MANAGER"
_FEWEST_ROLLOUTS, _LONGEST_PROMPT = 4, 512
_ACTOR, _ROLLOUT, _MODEL = (f"actor_rollout_ref.{part}" for part in ("actor", "rollout", "model"))
# Of an actor or a critic, these say how an engine runs it, and not what it learns.
_ENGINE_KEYS = ("_target_", "strategy", "fsdp_config", "fsdp", "qat", "checkpoint", "profiler", "model")
_ENGINE_WORDS = ("batch_size", "max_token_len", "parallel", "compile", "entropy_from", "pad_to", "prefix_grouper")
# Each would need a GPU or reach outside the scratch folder. It goes back to verl's default, and the report says so.
_TURNED_OFF = (
    *(
        f"{_MODEL}.{name}"
        for name in ("use_fused_kernels", "use_liger", "enable_activation_offload", "tiled_mlp", "mtp")
    ),
    *(f"{_ROLLOUT}.{name}" for name in ("quantization", "enable_rollout_routing_replay", "trace", "prometheus")),
    *(f"{_ROLLOUT}.{name}" for name in ("moe_load_balance_metrics_interval", "disaggregation", "engine_kwargs")),
    *(f"trainer.{name}" for name in ("checkpoint_callback_class", "default_hdfs_dir", "critic_warmup")),
    *("reward.reward_model", "distillation", "global_profiler", "skip"),
)
# These only place the work on a cluster.
_FROM_VERL = (
    *(f"{_ROLLOUT}.{name}" for name in ("data_parallel_size", "expert_parallel_size", "pipeline_model_parallel_size")),
    *(f"{_ROLLOUT}.{name}" for name in ("checkpoint_engine", "profiler", "logprobs_mode", "qat", "max_num_seqs")),
    *(f"{_MODEL}.{name}" for name in ("use_shm", "hf_config_path", "tokenizer_path", "override_config")),
    *("actor_rollout_ref.ref", "ray_kwargs", "transfer_queue", "data.use_shm", "data.gen_batch_size"),
    *("model_engine", "trainer.resume_from_path", "trainer.resume_mode", "trainer.del_local_ckpt_after_load"),
)


class Miniature:
    """A copy of a real run's config, shrunk to run on one CPU.

    `folder` holds the tiny model as `model`, and the tiny critic, if there is one, as `critic`.
    """

    def __init__(self, real: DictConfig, folder: Path) -> None:
        self._real, self._folder = real, folder
        with resources.files("verl.trainer.config").joinpath("_generated_ppo_trainer.yaml").open() as file:
            self._verl_defaults = _expand_home(OmegaConf.to_container(OmegaConf.load(file)))
        self.replaced: list[str] = []
        # The private Ray has a home folder of its own.
        self.config = DictConfig(_expand_home(OmegaConf.to_container(real)))
        self.config.pop("hydra", None)
        self._use_cpu_backend()
        self._use_tiny_models()
        self._redirect_outputs()
        self._shrink_batches()
        self._set("trainer.v1.trainer_mode", "${brorl.trainer:${brorl.mode},rehearsal}")
        self._set(f"{_ROLLOUT}.agent.agent_loop_manager_class", "verl_brorl.rehearsal.rollouts.Manager")
        self._set(f"{_ROLLOUT}.name", "rehearsal")

    @property
    def environment(self) -> dict[str, str]:
        """Returns the variables that the real command gives its workers, such as PYTHONPATH, and its manager's name."""
        variables = OmegaConf.select(self._real, "ray_kwargs.ray_init.runtime_env.env_vars") or {}
        manager = self._real.actor_rollout_ref.rollout.agent.agent_loop_manager_class
        ours = ("CUDA_", "RAY_", "GLOO_", "VERL_PLATFORM", "HOME", "TMPDIR")
        users = {str(name): str(value) for name, value in variables.items() if not str(name).startswith(ours)}
        return users | {MANAGER_VARIABLE: manager}

    def _set(self, key: str, value: Any) -> None:
        OmegaConf.update(self.config, key, copy.deepcopy(value), merge=False, force_add=True)

    def _use_cpu_backend(self) -> None:
        """Switches the config to the CPU back end on one node, and turns off what needs a GPU or reaches outside."""
        defaults = flattened(self._verl_defaults, with_nodes=True)
        users = flattened(OmegaConf.to_container(self.config), with_nodes=True)
        changed = [key for key in _TURNED_OFF if users.get(key) != defaults[key]]
        if changed:
            self.replaced.append(f"these were off: {', '.join(changed)}")
        for key in (*_TURNED_OFF, *_FROM_VERL):
            self._set(key, defaults.get(key))
        for key in (_ACTOR, "critic"):
            self._set(key, _as_fsdp_config(users[key], defaults[key]))
        self.config.merge_with(RECIPES["cpu"])
        libraries = self._real.actor_rollout_ref.model.external_lib or []
        libraries = [libraries] if isinstance(libraries, str) else list(libraries)
        ours = [RECIPES["cpu"].actor_rollout_ref.model.external_lib, "verl_brorl.rehearsal.rollouts"]
        self._set(f"{_MODEL}.external_lib", [*ours, *libraries])
        self._set("trainer.nnodes", 1)
        self._set(f"{_ROLLOUT}.nnodes", int(self.config.brorl.mode == "separate_async"))
        self._set(f"{_ROLLOUT}.n_gpus_per_node", 1)
        if self._real.reward.reward_model.enable:
            function = {"path": "pkg://verl_brorl.rehearsal.rewards", "name": "zero_reward"}
            self._set("reward.custom_reward_function", function)

    def _use_tiny_models(self) -> None:
        """Points the actor and the critic to the tiny random models, with a small new adapter under LoRA."""
        self._set(f"{_MODEL}.path", str(self._folder / "model"))
        self._set("critic.model.path", str(self._folder / "critic"))
        self._set("critic.model.trust_remote_code", self._real.critic.model.trust_remote_code)
        model = self._real.actor_rollout_ref.model
        if uses_lora(self._real):
            self._set(f"{_MODEL}.lora_rank", min(model.lora_rank or 8, 8))
            self._set(f"{_MODEL}.lora.rank", 0)
            self._set(f"{_MODEL}.lora_adapter_path", None)
        if model.lora_adapter_path:
            self.replaced.append("a new LoRA adapter in place of yours")

    def _redirect_outputs(self) -> None:
        """Sends checkpoints, dumps and logs to the scratch folder, and has a failure recorded there."""
        trainer, run = self.config.trainer, self._folder / "run"
        trainer.update(default_local_dir=str(run), logger=["file"], save_freq=1, test_freq=-1, total_epochs=1000)
        for key in ("rollout_data_dir", "validation_data_dir"):
            trainer[key] = trainer[key] and str(run / key)
        if self._real.trainer.resume_mode == "resume_path":
            self.replaced.append("a fresh start in place of trainer.resume_from_path")
        failures = {"_target_": "verl_brorl.rehearsal.observations.RecordFailure"}
        self.config.hydra = {"run": {"dir": str(self._folder / "hydra")}, "callbacks": {"failures": failures}}

    def _shrink_batches(self) -> None:
        """Shrinks the batch, the mini-batches, the micro-batches, the prompts and the groups."""
        real, config = self._real, self.config
        prompts = min(PROMPTS, real.data.train_batch_size)
        mini_batches = 2 if real.actor_rollout_ref.actor.ppo_mini_batch_size < real.data.train_batch_size else 1
        mini_batches = mini_batches if prompts % mini_batches == 0 else 1
        config.data.update(train_batch_size=prompts, filter_overlong_prompts=False)
        config.trainer.v1.separate_async.parameter_sync_step = mini_batches
        # One row at a time, since each token's logits take 0.6 MB in a large vocabulary. Sharing a prompt needs two.
        rows = 2 if real.brorl.share_prompts else 1
        for key in (_ACTOR, "critic"):
            sizes = {"ppo_mini_batch_size": prompts // mini_batches, "ppo_micro_batch_size_per_gpu": rows}
            OmegaConf.update(config, key, sizes | {"use_dynamic_bsz": False})
        for key in (_ROLLOUT, "actor_rollout_ref.ref"):
            sizes = {"log_prob_micro_batch_size": None, "log_prob_micro_batch_size_per_gpu": rows}
            OmegaConf.update(config, key, sizes | {"log_prob_use_dynamic_bsz": False})
        rollout = config.actor_rollout_ref.rollout
        rollout.val_kwargs.n = 1
        if not (self._folder / "model/preprocessor_config.json").exists():  # verl cuts no prompt that holds an image
            rollout.prompt_length = min(rollout.prompt_length, _LONGEST_PROMPT)
        config.brorl.update(rehearse=False, reference_reset_every=load_settings(real).reference_reset_every and 1)
        config.brorl.rollout.update(max_lost_share=0.0, max_in_flight=None)
        self._shrink_groups()

    def _shrink_groups(self) -> None:
        """Lowers `rollout.n` to a small size that the method's settings allow, doubling it until they do."""
        real_n, grow = self._real.actor_rollout_ref.rollout.n, self.config.brorl.grow
        n = min(_FEWEST_ROLLOUTS, real_n)
        while True:
            self.config.actor_rollout_ref.rollout.n = n
            if grow.max_n:
                grow.max_n = n + max(n, SMALLEST_RETRY)
            self.config.brorl.n = max(n, 2)
            try:
                check_settings(self.config)
                return
            except UsageError:
                if n >= real_n:
                    raise
            n = min(2 * n, real_n)

    def describe_shrinking(self) -> list[str]:
        """Returns a phrase for each of the main settings that was shrunk, with its real and its small value."""
        keys = ("data.train_batch_size", f"{_ROLLOUT}.n", "brorl.grow.max_n", "brorl.reference_reset_every")
        pairs = {key: (OmegaConf.select(self._real, key), OmegaConf.select(self.config, key)) for key in keys}
        return [
            f"{key} from {format_flag_value(real)} to {format_flag_value(small)}"
            for key, (real, small) in pairs.items()
            if real != small
        ]


def _expand_home(value: Any) -> Any:
    """Returns a copy of nested dicts and lists in which each leading `~/` is expanded."""
    if isinstance(value, dict):
        return {key: _expand_home(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_expand_home(item) for item in value]
    return os.path.expanduser(value) if isinstance(value, str) and value.startswith("~/") else value


def _as_fsdp_config(users: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """Returns verl's default FSDP node for an actor or a critic, with the user's loss and optimiser settings."""
    kept = {
        key: users[key]
        for key in users.keys() & defaults.keys() - set(_ENGINE_KEYS)
        if not any(word in key for word in _ENGINE_WORDS)
    }
    if users["optim"]["_target_"] != defaults["optim"]["_target_"]:  # other engines name their optimisers otherwise
        shared = ("lr", "betas", "weight_decay", "clip_grad")
        kept["optim"] = defaults["optim"] | {key: users["optim"][key] for key in shared if key in users["optim"]}
    return defaults | kept
