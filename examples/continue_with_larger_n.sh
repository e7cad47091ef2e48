#!/bin/sh
# `RECIPE=prorl brorl_fsdp.sh` has stopped improving at N = 16. Go on from one of its checkpoints with a larger N, and
# beside that with the same N as the control:
#
#   FROM_STEP=100 examples/continue_with_larger_n.sh                  # N = 128, for 50 more steps
#   FROM_STEP=100 N=16 STEPS=400 examples/continue_with_larger_n.sh   # the control, with as many rollouts trained on
#
# Only N changes, and with it the recipe's learning rate. Give the OVERLAY and the flags that the first run had.
# docs/training.md says how to do the same with a command of your own.
. "$(dirname "$0")/common.sh"
export RECIPE="${RECIPE:-prorl}"
N=${N:-128} STEPS=${STEPS:-50}

for setting in "FROM_STEP=${FROM_STEP:-}" "N=$N" "STEPS=$STEPS"; do
    case ${setting#*=} in
        '' | 0* | *[!0-9]*) refuse "set ${setting%%=*} to a positive whole number. It is now '${setting#*=}'." ;;
    esac
done

FIRST_RUN=${RECIPE}_$ENGINE
START=$ROOT/checkpoints/$FIRST_RUN/global_step_$FROM_STEP
LAST_STEP=$((FROM_STEP + STEPS))

# verl counts both limits from the first run's start. An epoch has at least one step, so the step limit comes first.
set -- actor_rollout_ref.rollout.n="$N" \
    trainer.experiment_name="${FIRST_RUN}_from${FROM_STEP}_n$N" \
    trainer.total_training_steps="$LAST_STEP" \
    trainer.total_epochs="$LAST_STEP" \
    "$@"

# Once this run has a checkpoint of its own, the same command resumes from that rather than starting over.
locate_run "$@"
if [ ! -e "$RUN_FOLDER/latest_checkpointed_iteration.txt" ]; then
    [ -d "$START/actor" ] || refuse "$START/actor does not exist. Set FROM_STEP to a step whose weights $FIRST_RUN kept."
    set -- trainer.resume_mode=resume_path "trainer.resume_from_path='$START'" "$@"
fi
exec "$(dirname "$0")/brorl_fsdp.sh" "$@"
