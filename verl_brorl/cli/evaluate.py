"""Sample from a model or a server, score as training does, and print pass@k."""

import argparse
from pathlib import Path

from verl_brorl.cli.options import (
    add_reward_arguments,
    add_template_arguments,
    json_object,
    model_options,
    positive_number,
    reward_settings,
    share,
    whole_number,
)
from verl_brorl.errors import UsageError
from verl_brorl.text.terminal import print_tables, printable

_APPLIES_TO = {"dtype": ("cpu", "vllm"), "engine_kwargs": ("vllm",), "retries": ("server",)}
_APPLIES_TO |= {"base_model": ("cpu", "vllm"), "same_model": ("server",)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Example: verl-brorl evaluate checkpoints/my_run aime.parquet --samples 16 --out eval"
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="a name on the Hugging Face Hub, a model's folder, a verl checkpoint, a run's folder (for its latest "
        "checkpoint), or with --server the name that it serves",
    )
    parser.add_argument("data", nargs="+", metavar="DATA", help="files in verl's format, as `prepare` writes")
    parser.add_argument(
        "--out",
        type=Path,
        required=True,
        metavar="FOLDER",
        help="where the results go. After an interruption, the same command resumes",
    )
    parser.add_argument(
        "--base-model",
        metavar="MODEL",
        help="the model under a LoRA adapter that comes alone, as save_lora_only's does",
    )
    parser.add_argument("--limit", type=positive_number, metavar="N", help="take only the first N rows of each file")

    sampling = parser.add_argument_group("sampling")
    sampling.add_argument(
        "--samples", type=positive_number, default=1, metavar="N", help="responses to draw for each prompt (default: 1)"
    )
    sampling.add_argument("--temperature", type=float, default=0.6, metavar="T", help="0 is greedy (default: 0.6)")
    sampling.add_argument(
        "--top-p", type=share, default=1.0, metavar="P", help="the nucleus to sample from (default: 1, all)"
    )
    sampling.add_argument("--top-k", type=positive_number, metavar="K", help="sample from the K likeliest tokens only")
    sampling.add_argument(
        "--max-tokens", type=positive_number, default=8192, metavar="N", help="the longest response (default: 8192)"
    )
    sampling.add_argument("--seed", type=whole_number, default=0, help="the seed of the samples (default: 0)")
    sampling.add_argument(
        "--log-probs",
        action="store_true",
        help="also keep tokens and their log-probabilities, for `prepare --traces-from`",
    )
    add_template_arguments(sampling)

    add_reward_arguments(parser)

    engine = parser.add_argument_group("engine")
    where = engine.add_mutually_exclusive_group()
    where.add_argument("--server", metavar="URL", help="an OpenAI-compatible endpoint; the key is $OPENAI_API_KEY")
    where.add_argument("--engine", choices=("vllm", "cpu"), help="default: vllm where there is a GPU")
    engine.add_argument(
        "--same-model",
        action="store_true",
        default=None,
        help="resume though the server's address, or the name in its replies, has changed",
    )
    engine.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), help="default: float32 on a CPU")
    engine.add_argument(
        "--engine-kwargs", type=json_object, metavar="JSON", help="options for vLLM, such as tensor_parallel_size"
    )
    engine.add_argument(
        "--concurrency",
        type=positive_number,
        metavar="N",
        help="responses being generated at once (default: 32 on a CPU, 2048 in vLLM, 64 on a server)",
    )
    engine.add_argument(
        "--retries", type=whole_number, metavar="N", help="further attempts at a server's failed request (default: 5)"
    )


def run(args: argparse.Namespace) -> int:
    """Runs an evaluation and prints its tables. Returns 1 if any sample failed."""
    from verl_brorl.evaluation.evaluate import Evaluation, evaluate
    from verl_brorl.evaluation.results import summary_tables
    from verl_brorl.evaluation.samples import Sampling

    if not (0 <= args.temperature <= 2 and args.top_p):
        raise UsageError("--temperature must lie between 0 and 2, and --top-p above 0")
    model, engine = model_options(args), _choose_engine(args)
    assert model
    given = {name: value for name in _APPLIES_TO if (value := getattr(args, name)) is not None}
    for name in given:
        if engine not in _APPLIES_TO[name]:
            raise UsageError(f"--{name.replace('_', '-')} does not apply to the engine in use, {engine}. Leave it out")
    sampling = Sampling(args.temperature, args.top_p, args.top_k or -1, args.max_tokens, args.seed, args.log_probs)
    given |= {"limit": args.limit, "server": args.server, "concurrency": args.concurrency}
    out = args.out.expanduser()
    totals, failures = evaluate(
        Evaluation(model, args.data, out, args.samples, sampling, engine, **reward_settings(args), **given)
    )
    print_tables(summary_tables(totals))
    for count, reason in failures:
        print(printable(f"Failed {count:,} times: {reason}"))
    print(printable(f"Wrote responses.parquet, pass_rates.parquet and a log for `verl-brorl report` to {out}"))
    if failures.total:
        print("Failed samples are left out of the scores. Run the same command again to retry them.")
    return 1 if failures.total else 0


def _choose_engine(args: argparse.Namespace) -> str:
    """Returns "server", "vllm" or "cpu", as the flags say, or else by whether there is a GPU."""
    if args.server is not None:
        if not args.server.startswith(("http://", "https://")):
            raise UsageError("--server needs a whole URL, such as http://localhost:8000/v1")
        return "server"
    import torch

    return args.engine or ("vllm" if torch.cuda.is_available() else "cpu")
