# Every example sources this file. See docs/training.md.

refuse() {
    printf '%s: %s\n' "${0##*/}" "$*" >&2
    exit 2
}

# A relative path would name a different folder on each node, since Ray's workers have their own working directories.
case ${BRORL_ROOT:-} in
    /*) ROOT=${BRORL_ROOT%/} ;;
    *) refuse "set BRORL_ROOT to the absolute path of a folder that every node shares, such as /mnt/shared/brorl." \
        "Data and checkpoints go there. It is now '${BRORL_ROOT:-}'." ;;
esac

# ENGINE goes into experiment names: fsdp, or else the overlays.
ENGINE=$(printf %s "${OVERLAY:-fsdp}" | tr , _)

uses_megatron() {
    case ,${OVERLAY:-}, in *,megatron,*) return 0 ;; esac
    return 1
}

# The trainer leaves the GPU while vLLM generates, and keeps only each layer's input for the backward pass.
# The reference follows param_offload, which covers gradients too.
MEGATRON_MEMORY="
    actor_rollout_ref.actor.megatron.param_offload=true
    actor_rollout_ref.actor.megatron.optimizer_offload=true
    actor_rollout_ref.actor.megatron.override_transformer_config.recompute_granularity=full
    actor_rollout_ref.actor.megatron.override_transformer_config.recompute_method=uniform
    actor_rollout_ref.actor.megatron.override_transformer_config.recompute_num_layers=1"

# Sets RUN_NAME and RUN_FOLDER from these flags. As in Hydra, the last of a kind wins.
locate_run() {
    RUN_FOLDER=
    for flag; do
        case ${flag#++} in
            trainer.experiment_name=*) RUN_NAME=$(unquote "${flag#*=}") ;;
            trainer.default_local_dir=*) RUN_FOLDER=$(unquote "${flag#*=}") ;;
        esac
    done
    RUN_FOLDER=${RUN_FOLDER:-$ROOT/checkpoints/$RUN_NAME}
}

unquote() {
    printf %s "$1" | tr -d "'\""
}

# Runs verl with these flags, which must name the experiment. verl's default logger would need a wandb account.
train() {
    locate_run "$@"
    exec python -m verl.trainer.main_ppo \
        trainer.project_name=verl_brorl \
        "trainer.default_local_dir='$RUN_FOLDER'" \
        trainer.max_actor_ckpt_to_keep=3 \
        "trainer.logger=[console,tensorboard]" \
        "++ray_kwargs.ray_init.runtime_env.env_vars.TENSORBOARD_DIR='$RUN_FOLDER/tensorboard'" \
        "$@"
}
