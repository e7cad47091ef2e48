"""SmolLM2-135M-Instruct on Reasoning Gym's tasks, as the library makes them by default, with the package's reward.

`python -m benchmarks.study.puzzles` prints the starting pass rates, from which alone the tasks were chosen.
"""

import sys
from functools import cached_property, lru_cache
from itertools import count, islice
from pathlib import Path

import numpy as np
import torch
from transformers import AutoTokenizer

from benchmarks.study.sampling import count_correct
from benchmarks.study.task import Problem, Task, load_model
from verl_brorl.rewards import compute_score
from verl_brorl.rewards.gym.reward import puzzle_gold
from verl_brorl.rewards.gym.tasks import library

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# All whose median question has at most 46 tokens and whose median answer at most 4, but syllogism, which is yes or no.
SURVEYED = (
    *("basic_arithmetic", "calendar_arithmetic", "chain_sum", "count_bits", "count_primes", "family_relationships"),
    *("gcd", "lcm", "letter_counting", "number_sequence", "simple_equations"),
)
CHOSEN = ("calendar_arithmetic", "count_bits", "family_relationships", "gcd", "letter_counting", "number_sequence")
# The library makes item i from seed + i, so each use has a range of its own.
_HELD_OUT, _SUPERVISED, _SURVEY, _RANGE = 1001, 1002, 1003, 100_000
_START_STEPS, _START_BATCH, _START_RATE = 30, len(SURVEYED), 1e-4


def _stream(tasks, seed, **options):
    """The tasks take turns."""
    datasets = {task: library().create_dataset(task, size=_RANGE, seed=seed * _RANGE, **options) for task in tasks}
    for index in count():
        for task, dataset in datasets.items():
            entry = dataset[index]
            yield Problem(entry["question"], puzzle_gold(task, options, entry), f"<answer>{entry['answer']}</answer>")


def _new(problems, known=()):
    seen = {problem.prompt for problem in known}
    return (each for each in problems if not (each.prompt in seen or seen.add(each.prompt)))


def _for_the_start():
    return islice(_stream(SURVEYED, _SUPERVISED), _START_STEPS * _START_BATCH)


class Puzzles(Task):
    name, response_limit, stop_id = "puzzles", 14, 2
    pool, samples, mini_batches, batch_scale = 128, 16, 1, 0.5
    first_model, tasks, options = "puzzles", CHOSEN, ()
    shares_trees = True
    # Without these instructions, bf16 is many times slower than fp32.
    mixes_precision = any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))

    @cached_property
    def tokenizer(self):
        return AutoTokenizer.from_pretrained(MODEL)

    @cached_property
    def held_out(self):
        return list(islice(_new(_stream(self.tasks, _HELD_OUT, **dict(self.options)), _for_the_start()), 192))

    def problems(self, seed):
        return _new(_stream(self.tasks, seed, **dict(self.options)), self.held_out)

    def prompt_ids(self, problem):
        chat = [{"role": "system", "content": ""}, {"role": "user", "content": problem.prompt}]
        return tuple(self.tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False))

    def trace_ids(self, problem):
        return (*self.tokenizer.encode(problem.trace), self.stop_id)

    def reward(self, problem, response):
        """A response that is cut off earns nothing, in every arm."""
        text = self.tokenizer.decode(response, skip_special_tokens=True) if response[-1] == self.stop_id else ""
        return _score(text, problem.gold)

    def pretrain(self, folder):
        """It has to learn the tags, and to answer at once."""
        torch.manual_seed(0)
        model = load_model(MODEL)
        self.train_supervised(model, _for_the_start(), _START_STEPS, _START_BATCH, _START_RATE)
        model.save_pretrained(folder)


@lru_cache(maxsize=1 << 16)
def _score(text, gold):
    return compute_score("reasoning_gym/any", text, gold)


PUZZLES = Puzzles()


def survey(folder):
    model = load_model(folder)
    print("| task | pass@1 | easy | in between | rare | never solved |\n| --- | ---: | ---: | ---: | ---: | ---: |")
    for task in SURVEYED:
        right = np.array(count_correct(model, PUZZLES, list(islice(_stream([task], _SURVEY), 32))))
        kinds = np.histogram(right, [0, 1, 3, 8, PUZZLES.samples + 1])[0][::-1]
        print(f"| `{task}` | {100 * right.mean() / PUZZLES.samples:.1f} | {' | '.join(map(str, kinds))} |", flush=True)


if __name__ == "__main__":
    start = Path(sys.argv[1] if sys.argv[1:] else Path(__file__).parents[1] / "results/puzzles")
    if not (start / "model.safetensors").exists():
        PUZZLES.pretrain(start)
    survey(start)
