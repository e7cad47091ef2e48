#!/bin/sh
# RL-PLUS and its control from public data to the paper's tables. Steps: data, train, evaluate, report.
# GPQA is gated, so accept its terms and run `hf auth login` first. The paper's LeetCode set is left out.
. "$(dirname "$0")/steps.sh"
STEPS="data train evaluate report"
BASE="$ROOT/models/Qwen2.5-Math-7B-16k"

step_data() {
    hf download Qwen/Qwen2.5-Math-7B --local-dir "$BASE"
    sed -i -E 's/("rope_theta": )[0-9.]+/\140000/; s/("max_position_embeddings": )[0-9]+/\116384/' "$BASE/config.json"
    verl-brorl prepare Elliott/Openr1-Math-46k-8192 --instruction '' --out openr1.parquet
    verl-brorl prepare HuggingFaceH4/MATH-500 --split test --instruction '' --out math500_bare.parquet
    prepare_math_benchmarks math_benchmarks_bare.parquet --instruction ''

    hf download livecodebench/code_generation_lite test.jsonl --repo-type dataset --local-dir livecodebench
    verl-brorl prepare livecodebench/test.jsonl --data-source livecodebench --out livecodebench.parquet
    verl-brorl prepare allenai/ai2_arc --subset ARC-Challenge --split test --out arc.parquet
    verl-brorl prepare Idavidrein/gpqa --subset gpqa_diamond --out gpqa.parquet
    verl-brorl prepare openai/openai_humaneval TIGER-Lab/MMLU-Pro livecodebench.parquet arc.parquet gpqa.parquet \
        --split test --out other_benchmarks.parquet
}

step_train() {
    RECIPE=grpo "$EXAMPLES/rl_plus_fsdp.sh"
    RECIPE=rl_plus "$EXAMPLES/rl_plus_fsdp.sh"
}

# The paper's settings: the mean of 5 samples at temperature 0.6. The 8,192 tokens are from its code.
score() {
    for table in math_benchmarks_bare other_benchmarks; do
        verl-brorl evaluate "$1" $table.parquet --out "$ROOT/eval/$table/$2" \
            --samples 5 --temperature 0.6 --max-tokens 8192 --chat-template "$EXAMPLES/rl_plus.jinja" \
            --engine-kwargs '{"data_parallel_size": 8}'
    done
}

step_evaluate() {
    score "$BASE" base
    for recipe in grpo rl_plus; do score "$ROOT/checkpoints/${recipe}_$ENGINE" "${recipe}_$ENGINE"; done
}

step_report() {
    for table in math_benchmarks_bare other_benchmarks; do
        results="$ROOT/eval/$table"
        verl-brorl report "$results/grpo_$ENGINE" "$results/rl_plus_$ENGINE" "$results/base" \
            --out "$ROOT/rl_plus_$table.html" --csv "$ROOT/rl_plus_$table.csv"
    done
}

run_steps "$@"
