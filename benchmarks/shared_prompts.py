"""Times the three passes of training with `brorl.share_prompts`, beside verl's own micro-batches and attention.

It runs on one GPU, or with `VERL_PLATFORM=cpu` on one core. Further flags go to verl. benchmarks/README.md gives the
method.
"""

import argparse
import ctypes
import random
import sys
import time
from contextlib import nullcontext, redirect_stdout
from itertools import accumulate, product
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from huggingface_hub import snapshot_download
from one_rank import ACTOR, DEVICE, MODEL, ROLLOUT, OneRank, compose, join_ranks, make_row, release, report

from verl_brorl.training.ranks.micro_batches import FsdpPacking

PASSES = ("old", "reference", "update")


def keep_freed_memory():
    """As torch's allocator does on a GPU. Otherwise a virtual machine spends most of a pass on handing out pages."""
    trim_threshold, mmap_max = -1, -4
    ctypes.CDLL(None).mallopt(trim_threshold, -1)
    ctypes.CDLL(None).mallopt(mmap_max, 0)


class TimedRank(OneRank):
    """Notes each call's seconds, and the most memory that it adds in tensors. On a CPU, the time is the process's."""

    def __init__(self, config):
        super().__init__(config)
        self.seconds, self.bytes = {}, {}

    def _run(self, name, method, work):
        release()
        if DEVICE == "cpu":
            with torch.profiler.profile(profile_memory=True) as profile:
                profile.toggle_collection_dynamic(False, [torch.profiler.ProfilerActivity.CPU])  # memory alone
                started, result = time.process_time(), method(work)
                self.seconds[name] = time.process_time() - started
            events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
            self.bytes[name] = max(accumulate(event.nbytes() for event in events))
            return result
        torch.cuda.reset_peak_memory_stats()
        held, started, result = torch.cuda.memory_allocated(), time.perf_counter(), method(work)
        torch.cuda.synchronize()
        self.seconds[name], self.bytes[name] = time.perf_counter() - started, torch.cuda.max_memory_allocated() - held
        return result


def draw_groups(rows, n, prompt, response):
    """All rows have one length, so that verl's passes lose nothing to padding."""
    rng = random.Random(0)

    def tokens(count):
        return tuple(rng.choices(range(100, 30_000), k=count))

    prompts = [tokens(prompt) for _ in range(rows // n)]
    return [[make_row(each, tokens(response), number % 2 == 0, False) for number in range(n)] for each in prompts]


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a folder, or a name on the Hub")
    parser.add_argument("--rows", type=int, default=64, help="of an update")
    parser.add_argument("--tokens", type=int, default=200, help="of a row")
    parser.add_argument("--limit", type=int, default=2000, help="on the tokens of a micro-batch")
    parser.add_argument("--n", type=int, nargs="+", default=[8, 64])
    parser.add_argument("--prompts", type=float, nargs="+", default=[0.1, 0.5, 0.9], help="as shares of a row")
    options, flags = parser.parse_known_args()
    join_ranks(1)
    keep_freed_memory()
    files = ["*.json", "*.txt", "*.safetensors"]
    model = options.model if Path(options.model).is_dir() else snapshot_download(options.model, allow_patterns=files)
    common = [f"{MODEL}.path={model}", f"{MODEL}.enable_gradient_checkpointing=true", f"{ROLLOUT}.dtype=bfloat16"]
    common += ["algorithm.adv_estimator=grpo", f"{ACTOR}.use_kl_loss=true", f"{ACTOR}.use_dynamic_bsz=true"]
    common += [f"{ACTOR}.ppo_max_token_len_per_gpu={options.limit}", *flags]
    rank = TimedRank(compose("plugin", *common))
    torch.set_num_threads(1)  # after the CPU back end has set its own. Idle threads spin, which counts as CPU time

    def measure(groups, shares):
        sizes = f"data.train_batch_size={len(groups)}", f"{ACTOR}.ppo_mini_batch_size={len(groups)}"
        config = compose("plugin", *common, *sizes, f"{ROLLOUT}.n={len(groups[0])}", f"brorl.share_prompts={shares}")
        with nullcontext() if shares else mock.patch.object(FsdpPacking, "_pack", return_value=None):
            rank.step(config, groups)
        return [rank.seconds[name] for name in PASSES], max(rank.bytes.values()) / 2**30

    measure(draw_groups(4, 4, 30, 30), shares=True)  # Adam makes its state, and sharing checks itself
    # verl's work does not depend on where a prompt ends, so it runs only before and after the others.
    plain = draw_groups(options.rows, options.n[0], options.tokens // 2, options.tokens - options.tokens // 2)
    before, results = measure(plain, shares=False), {}
    for share, n in product(options.prompts, options.n):
        prompt = round(share * options.tokens)
        results[prompt, n] = measure(draw_groups(options.rows, n, prompt, options.tokens - prompt), shares=True)
    after = measure(plain, shares=False)
    verls, verls_peak = min(before, after, key=lambda result: sum(result[0]))
    report(f"verl took {sum(before[0]):.1f} s and {sum(after[0]):.1f} s. The faster counts, with {verls_peak:.2f} GiB.")
    report("prompt | N | seconds | speed-up | of old, reference, update | allowed | reached | peak GiB")
    for (prompt, n), (ours, peak) in results.items():
        speed_up, allowed = sum(verls) / sum(ours), n * options.tokens / (prompt + n * (options.tokens - prompt))
        of_passes = ", ".join(f"{theirs / mine:.2f}" for theirs, mine in zip(verls, ours, strict=True))
        report(
            f"{prompt / options.tokens:.0%} | {n} | {sum(ours):.1f} | {speed_up:.2f} | {of_passes} | {allowed:.2f} | "
            f"{speed_up / allowed:.0%} | {peak:.2f}"
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):  # verl prints much
        main()
