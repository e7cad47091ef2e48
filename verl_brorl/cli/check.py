"""Find what in a training file would crash a run or waste it."""

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from verl_brorl.cli.terminal import printable, whole_number
from verl_brorl.errors import UsageError

if TYPE_CHECKING:
    from verl_brorl.data.tokens import ModelOptions

_NEED_MODEL = ("max_prompt_length", "max_response_length", "chat_template", "template_kwargs", "trust_remote_code")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", help="a file in verl's format")
    parser.add_argument("--val", action="append", default=[], metavar="FILE", help="a validation file; may be repeated")
    parser.add_argument("--prompt-key", default="prompt", metavar="NAME", help="as data.prompt_key (default: prompt)")
    parser.add_argument("--expert-key", default="target", metavar="NAME", help="as brorl.expert.key (default: target)")
    reward = parser.add_mutually_exclusive_group()
    reward.add_argument("--no-verify", action="store_true", help="judge no gold or trace: training has another reward")
    reward.add_argument("--require-think-end", action="store_true", help="as the reward's option of that name")
    parser.add_argument(
        "--sample",
        type=whole_number,
        default=2500,
        metavar="N",
        help="rows whose golds are parsed and traces tried; 0 for all (default: %(default)s)",
    )
    model = parser.add_argument_group("with a model's tokenizer")
    model.add_argument("--model", help="a folder or a hub name; no weights are loaded")
    model.add_argument("--max-prompt-length", type=whole_number, metavar="N", help="default: 1024")
    model.add_argument("--max-response-length", type=whole_number, metavar="N", help="default: 8192")
    model.add_argument("--chat-template", type=Path, metavar="FILE", help="a Jinja file to use instead of the model's")
    model.add_argument(
        "--template-kwargs", type=_json_object, metavar="JSON", help="as data.apply_chat_template_kwargs"
    )
    model.add_argument("--trust-remote-code", action="store_true", default=None, help="run the model's own code")


def run(args: argparse.Namespace) -> int:
    from verl_brorl.data.check import CheckOptions, check

    options = CheckOptions(
        validation=tuple(args.val),
        prompt_key=args.prompt_key,
        expert_key=args.expert_key,
        require_think_end=args.require_think_end,
        verify=not args.no_verify,
        sample_size=args.sample,
        model=_model_options(args),
    )
    findings = check(args.file, options)
    if findings.example:
        print("One expert row, as it will be tokenised:")
        for label, text in findings.example.items():
            print(f"  {label}: {printable(text)}")
    for level, lines in ("note", findings.notes), ("warning", findings.warnings), ("error", findings.errors):
        for line in lines:
            print(f"{level}: {printable(line)}")
    verdict = "Failed" if findings.errors else "Passed"
    print(f"{verdict}: {len(findings.errors)} error(s), {len(findings.warnings)} warning(s).")
    return 1 if findings.errors else 0


def _model_options(args: argparse.Namespace) -> "ModelOptions | None":
    from verl_brorl.data.tokens import ModelOptions

    given = {name: getattr(args, name) for name in _NEED_MODEL if getattr(args, name) is not None}
    if args.model is None:
        if given:
            raise UsageError(f"--{next(iter(given)).replace('_', '-')} needs a tokenizer. Add --model")
        return None
    if args.chat_template:
        try:
            given["chat_template"] = args.chat_template.read_text(encoding="utf-8-sig")
        except UnicodeError as error:
            raise UsageError(f"{args.chat_template} is not UTF-8 text. Save it as that") from error
    return ModelOptions(args.model, **given)


def _json_object(text: str) -> dict[str, Any]:
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError, RecursionError) as error:
        raise argparse.ArgumentTypeError("""expected JSON such as '{"enable_thinking": false}'""") from error
