"""Find what in a training file would crash a run or waste it."""

import argparse

from verl_brorl.cli.options import (
    add_reward_arguments,
    add_template_arguments,
    model_options,
    positive_number,
    reward_settings,
    whole_number,
)
from verl_brorl.errors import UsageError
from verl_brorl.text.terminal import print_tables, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Example: verl-brorl check train.parquet --val train_val.parquet --model Qwen/Qwen2.5-Math-7B"
    parser.add_argument("file", help="a training file in verl's format, as `prepare` writes")
    parser.add_argument("--val", action="append", default=[], metavar="FILE", help="a validation file; may be repeated")
    parser.add_argument(
        "--prompt-key", default="prompt", metavar="NAME", help="the column of prompts (default: prompt)"
    )
    parser.add_argument(
        "--expert-key", default="target", metavar="NAME", help="the column of experts' traces (default: target)"
    )
    parser.add_argument(
        "--log-probs-key",
        metavar="NAME",
        help="the column of a teacher's log-probabilities (default: target_log_probs)",
    )
    parser.add_argument(
        "--expert-use",
        choices=("whole", "prefix"),
        default="whole",
        help="your brorl.expert.use; a trace for a prefix may be long, and lack its answer (default: %(default)s)",
    )
    parser.add_argument("--no-verify", action="store_true", help="judge no answer or trace, and try no cheat")
    parser.add_argument(
        "--sample",
        type=whole_number,
        default=2500,
        metavar="N",
        help="how many rows get the slow checks of answers, traces and tokens; 0 for all (default: %(default)s). "
        "Cheats are tried on up to 64 of them for a source, or with 0 on up to 2,500 in all",
    )
    add_reward_arguments(parser)
    model = parser.add_argument_group("with a model's tokenizer")
    model.add_argument("--model", help="a folder or a hub name; no weights are loaded")
    model.add_argument(
        "--max-prompt-length", type=whole_number, metavar="N", help="your data.max_prompt_length (default: 1024)"
    )
    model.add_argument(
        "--max-response-length", type=whole_number, metavar="N", help="your data.max_response_length (default: 8192)"
    )
    model.add_argument(
        "--max-model-len",
        type=positive_number,
        metavar="N",
        help="your actor_rollout_ref.rollout.max_model_len (default: the model's own context)",
    )
    add_template_arguments(model)


def run(args: argparse.Namespace) -> int:
    """Checks a training file and prints the findings. Returns 1 if any is an error."""
    from verl_brorl.check.verdict import CheckOptions, check

    if args.max_model_len and args.model is None:
        raise UsageError("--max-model-len needs a tokenizer. Add --model")
    if args.no_verify and (args.require_think_end or args.reward_kwargs):
        raise UsageError("--no-verify calls no reward. Leave it out, or leave out the reward's flags")
    if args.log_probs_key and args.expert_use == "prefix":
        raise UsageError("a prefix is not trained on, so it needs no log-probabilities. Leave out --log-probs-key")
    options = CheckOptions(
        validation=tuple(args.val),
        prompt_key=args.prompt_key,
        expert_key=args.expert_key,
        log_probs_key=args.log_probs_key,
        as_prefixes=args.expert_use == "prefix",
        verify=not args.no_verify,
        sample_size=args.sample,
        model=model_options(args),
        max_model_len=args.max_model_len,
        **reward_settings(args),
    )
    report = check(args.file, options)
    if report.example:
        print("One expert row, as it will be tokenised:")
        for label, text in report.example.items():
            print(f"  {label}: {printable(text)}")
    print_tables([report.cheats] if report.cheats else [])
    for level, lines in ("note", report.notes), ("warning", report.warnings), ("error", report.errors):
        for line in lines:
            print(f"{level}: {printable(line)}")
    verdict = "Failed" if report.errors else "Passed"
    print(f"{verdict}: {len(report.errors)} error(s), {len(report.warnings)} warning(s).")
    return 1 if report.errors else 0
