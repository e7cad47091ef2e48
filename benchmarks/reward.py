"""Times the code and math rewards against verl's, and fails if a target is missed.

    python benchmarks/reward.py [PASS_RATES_FOLDER]

Math needs the folder. It holds JSON Lines files from jkomiyama/BoInf-code-publish: a row has `gold_answer` and
`all_answers`.
"""

import argparse
import json
import os
import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations
from pathlib import Path

from verl_brorl.rewards import compute_score, extract_answer
from verl_brorl.rewards.math.pool import Limits

ROLLOUTS = 512
THREADS = 32  # the most that verl's reward worker gets from asyncio
REASONING = "We expand $(x+1)^2 = x^2 + 2x + 1$ and divide by $\\frac{3}{4}$, which leaves 12 cases to check.\n" * 20
PATHOLOGICAL = ["9^{9^{9^9}}", "2^{2^{40}}", "(10^{9})!", "7^{7^{7^7}}"]
REPEATED_UNITS = [
    REASONING,
    "\\boxed{",
    "\\boxed{1} or ",
    "{",
    "Answer: ",
    "#### 1\n",
    "the answer is ",
    " ",
    "<|",
    "*",
]

Job = tuple[str, str]
Scorer = Callable[[str, str], float]


def ours(response: str, gold: str) -> float:
    return compute_score("math", response, gold)["score"]


def respond(answer: str) -> str:
    return f"{REASONING}</think>\n\nThe answer is $\\boxed{{{answer}}}$."


def draw_jobs(folder: Path, prompts_per_file: int) -> list[Job]:
    """Responses to the prompts with the most distinct answers, where a cache helps least."""
    draw, jobs = random.Random(0), []
    for path in sorted(folder.glob("*.jsonl")):
        rows = [json.loads(line) for line in path.read_text("utf-8").splitlines()]
        rows.sort(key=lambda row: -len({answer for answer, _ in row["all_answers"]}))
        for row in rows[:prompts_per_file]:
            jobs += [
                (respond(answer), row["gold_answer"]) for answer, _ in draw.choices(row["all_answers"], k=ROLLOUTS)
            ]
    if not jobs:
        raise SystemExit(f"no rows in {folder}/*.jsonl")
    return jobs


def run(scorer: Scorer, jobs: list[Job], threads: int = THREADS) -> tuple[list[float], list[float]]:
    """Each job's score, and the seconds from the start of the batch until it was known."""
    start = time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        results = list(pool.map(lambda job: (scorer(*job), time.perf_counter() - start), jobs))
    return [score for score, _ in results], [seconds for _, seconds in results]


def speed(jobs: list[Job]) -> bool:
    from verl.utils.reward_score.math_verify import compute_score as verls

    scores, seconds = {}, {}
    for name, scorer in (("ours", ours), ("verl", verls)):
        warm_up = [(respond(f"\\sqrt{{{n * n}}}"), str(n)) for n in range(1, 33)]
        # Starting the processes is not timed. verl's import torch, which can outlast its own time limit.
        if not any(all(run(scorer, warm_up)[0]) for _ in range(10)):
            raise SystemExit(f"{name}: the warm-up answers were not all rewarded")
        scores[name], finished = run(scorer, jobs)
        seconds[name] = max(finished)
        print(f"{name}: {len(jobs)} responses in {seconds[name]:.2f} s, {sum(scores[name]):.0f} rewarded")
    differences = sum(a != b for a, b in zip(scores["ours"], scores["verl"], strict=True))
    ratio = seconds["verl"] / seconds["ours"]
    print(f"{ratio:.1f} times faster (target 5); {len(set(jobs))} distinct pairs; {differences} verdicts differ")
    return ratio >= 5


# Ways to count the pairs of a list that add up to k. All but the first four are wrong.
PROGRAMS = [
    "print(sum(a[i] + a[j] == k for i in range(n) for j in range(i)))",
    "seen, total = {}, 0\nfor x in a:\n    total += seen.get(k - x, 0)\n    seen[x] = seen.get(x, 0) + 1\nprint(total)",
    "from itertools import combinations\nprint(sum(x + y == k for x, y in combinations(a, 2)))",
    "from collections import Counter\nc = Counter(a)\nprint(sum(c[k - x] - (2 * x == k) for x in a) // 2)",
    "print(sum(x + y == k for x in a for y in a) // 2)",
    "print(len({x for x in a if k - x in a}) // 2)",
    "print(sum(a[i] + a[i + 1] == k for i in range(n)))",
    "print(sum(a[i] + a[j] <= k for i in range(n) for j in range(i)))",
]
TESTS = 12


def code_speed() -> bool:
    """Every program's text is different, so that running equal programs once saves nothing."""
    from verl.utils.reward_score import prime_code

    draw = random.Random(0)
    lists = [[draw.randint(1, 9) for _ in range(30)] for _ in range(TESTS)]
    inputs = [f"{len(a)} 10\n{' '.join(map(str, a))}\n" for a in lists]
    outputs = [f"{sum(x + y == 10 for x, y in combinations(a, 2))}\n" for a in lists]
    gold = json.dumps({"inputs": inputs, "outputs": outputs})
    start = "n, k = map(int, input().split())\na = list(map(int, input().split()))"
    jobs = [(f"{REASONING}```python\ntry_{i} = 0\n{start}\n{PROGRAMS[i % 8]}\n```", gold) for i in range(ROLLOUTS)]
    scorers: dict[str, Scorer] = {
        "ours": ours,
        "verl": lambda *job: float(prime_code.compute_score(*job, continuous=True)[0]),
    }
    right, seconds = [], []
    for name, scorer in scorers.items():
        scores, finished = run(scorer, jobs, min(32, (os.cpu_count() or 1) + 4))
        right.append([score == 1 for score in scores])
        seconds.append(max(finished))
        print(f"{name}: {len(jobs)} programs on {TESTS} tests in {seconds[-1]:.1f} s, {sum(right[-1])} right")
    print(f"{seconds[1] / seconds[0]:.1f} times faster (target 3); the verdicts are the same: {right[0] == right[1]}")
    return seconds[1] >= 3 * seconds[0] and right[0] == right[1]


def isolation() -> bool:
    """Distinct symbolic answers, so that each needs a verifier, queued behind answers that hang."""

    def batch(first: int) -> list[Job]:
        return [(respond(f"\\sqrt{{{n * n}}}"), str(n)) for n in range(first, first + ROLLOUTS)]

    hanging = [(respond(answer), "7") for answer in PATHOLOGICAL]
    alone = max(run(ours, batch(1000))[1])
    scores, finished = run(ours, hanging + batch(2000))
    behind, limit = max(finished[len(hanging) :]), Limits().timeout_s
    print(
        f"{ROLLOUTS} distinct correct answers: {alone:.2f} s alone, {behind:.2f} s behind {len(hanging)} that hang "
        f"(target: at most {limit:.0f} s more); {sum(scores):.0f} rewarded"
    )
    return behind - alone <= limit and sum(scores) == ROLLOUTS


def linearity() -> bool:
    def seconds(unit: str, size: int) -> float:
        text, times = "Answer: " + unit * (size // len(unit)), []
        for _ in range(3):
            start = time.process_time()
            extract_answer(text)
            times.append(time.process_time() - start)
        return min(times)

    timings = [(seconds(unit, 250_000), seconds(unit, 1_000_000)) for unit in REPEATED_UNITS]
    growth = max(large / small for small, large in timings)
    print(
        f"extraction from 1 MB: {timings[0][1]:.3f} s for prose, {max(large for _, large in timings):.3f} s at worst; "
        f"4 times the text takes at most {growth:.1f} times as long (target 8; quadratic is 16)"
    )
    return growth <= 8


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--prompts-per-file", type=int, default=2)
    args = parser.parse_args()
    met = [code_speed()]
    if args.folder:
        met += [speed(draw_jobs(args.folder, args.prompts_per_file)), isolation(), linearity()]
    raise SystemExit(0 if all(met) else "a target was missed")
