# Every pipeline sources this file. Its arguments name the steps to run; without any, all run. See docs/training.md.
set -eu
EXAMPLES=$(cd "$(dirname "$0")/.." && pwd)
. "$EXAMPLES/common.sh"

run_steps() {
    [ $# -gt 0 ] || set -- $STEPS
    for step; do
        case " $STEPS " in *" $step "*) ;; *) refuse "there is no step '$step'. The steps are: $STEPS" ;; esac
    done
    mkdir -p "$ROOT/data" && cd "$ROOT/data"
    for step; do "step_$step"; done
}

# The six math benchmarks of both papers, in the file named first. Further arguments go to `prepare`.
prepare_math_benchmarks() {
    out=$1
    shift
    verl-brorl prepare HuggingFaceH4/aime_2024 AI-MO/aimo-validation-amc --split train --out "part1_$out" "$@"
    verl-brorl prepare math-ai/aime25 HuggingFaceH4/MATH-500 math-ai/minervamath math-ai/olympiadbench --split test \
        --out "part2_$out" "$@"
    verl-brorl prepare "part1_$out" "part2_$out" --out "$out"
}
