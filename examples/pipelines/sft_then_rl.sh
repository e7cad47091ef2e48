#!/bin/sh
# Supervised training on DeepSeek-R1's traces, and then the adaptive recipe, on 8 GPUs, with a table of what each
# added. Steps: data, sft, rl, evaluate, report.
# The settings are a starting point of ours, and have not been tuned.
. "$(dirname "$0")/steps.sh"
STEPS="data sft rl evaluate report"
SFT="$ROOT/checkpoints/sft"
START="$ROOT/models/Qwen2.5-1.5B-sft"

step_data() {
    verl-brorl prepare open-r1/OpenR1-Math-220k --val-size 500 --out r1.parquet
    verl-brorl prepare r1.parquet --for sft --out r1_sft.parquet
    prepare_math_benchmarks math_benchmarks.parquet
}

step_sft() {
    torchrun --standalone --nproc_per_node=8 -m verl.trainer.sft_trainer \
        model.path=Qwen/Qwen2.5-1.5B-Instruct \
        "data.train_files='$ROOT/data/r1_sft.parquet'" \
        data.custom_cls.path=pkg://verl_brorl.sft data.custom_cls.name=TraceDataset \
        data.max_length=16384 data.max_token_len_per_gpu=16384 data.truncation=right \
        optim.lr=2e-5 trainer.total_epochs=1 "trainer.logger=[console]" "trainer.default_local_dir='$SFT'"
    python -m verl.model_merger merge --backend fsdp --target_dir "$START" \
        --local_dir "$SFT/global_step_$(cat "$SFT/latest_checkpointed_iteration.txt")"
}

step_rl() {
    "$EXAMPLES/adaptive_fsdp.sh" "actor_rollout_ref.model.path='$START'" trainer.experiment_name=sft_then_rl \
        "data.train_files='$ROOT/data/r1.parquet'" "data.val_files='$ROOT/data/r1_val.parquet'"
}

score() {
    verl-brorl evaluate "$1" math_benchmarks.parquet --out "$ROOT/eval/sft_then_rl/$2" \
        --samples 16 --temperature 0.6 --top-p 0.95 --max-tokens 15360 --engine-kwargs '{"data_parallel_size": 8}'
}

step_evaluate() {
    score Qwen/Qwen2.5-1.5B-Instruct base
    score "$START" sft
    score "$ROOT/checkpoints/sft_then_rl" sft_then_rl
}

step_report() {
    results="$ROOT/eval/sft_then_rl"
    verl-brorl report "$results/sft" "$results/sft_then_rl" "$results/base" \
        --out "$ROOT/sft_then_rl.html" --csv "$ROOT/sft_then_rl.csv"
}

run_steps "$@"
