"""Each pipeline runs from `prepare` to its table, on a twin and on made-up rows in the layouts of its data sets."""

import csv
import json
import shlex

import pytest

from support.families import save_family_twin
from support.launcher import SUPPORT, TIME_LIMIT_S
from support.manual import ROOT
from verl_brorl.local_ray import private_ray
from verl_brorl.run_log import read_history

pytestmark = [pytest.mark.e2e, pytest.mark.slow]

MODELS = {
    "nvidia/Nemotron-Research-Reasoning-Qwen-1.5B": "r1_distill",
    "Qwen/Qwen2.5-Math-7B": "qwen2_5",
    "Qwen/Qwen2.5-1.5B-Instruct": "qwen2_5",
}
MATH = {"aime_2024", "aimo-validation-amc", "aime25", "MATH-500", "minervamath", "olympiadbench"}
TESTS = {"inputs": ["1 2\n"], "outputs": ["3\n"]}


def data_sets(n):
    """Row n of each file."""
    question, answer, trace = f"What is {n} + 7?", str(n + 7), f"<think>\nAdd.\n</think>\n\\boxed{{{n + 7}}}"
    math, user = {"problem": question, "answer": answer}, [{"role": "user", "content": question}]
    eurus = {
        "data_source": "taco",
        "prompt": [{"role": "system", "content": "Theirs."}, {"role": "user", "content": f"Add two numbers. ({n})"}],
        "ability": "code",
        "reward_model": {"ground_truth": json.dumps(TESTS), "style": "rule"},
        "extra_info": {"index": n},
    }
    return {
        "PRIME-RL/Eurus-2-RL-Data/train": eurus,
        "PRIME-RL/Eurus-2-RL-Data/validation": eurus,
        "agentica-org/DeepScaleR-Preview-Dataset/train": math | {"solution": f"So \\boxed{{{answer}}}."},
        "Elliott/Openr1-Math-46k-8192/train": {
            "data_source": "olympiads",
            "prompt": [{"role": "system", "content": "Theirs."}, *user],
            "reward_model": {"ground_truth": answer, "style": "rule"},
            "target": [{"role": "assistant", "content": trace}],
        },
        "open-r1/OpenR1-Math-220k/train": math | {"generations": [trace], "correctness_math_verify": [True]},
        "HuggingFaceH4/MATH-500/test": math,
        "HuggingFaceH4/aime_2024/train": math,
        "AI-MO/aimo-validation-amc/train": math | {"answer": float(answer)},
        "math-ai/aime25/test": math,
        "math-ai/minervamath/test": {"question": question, "answer": answer},
        "math-ai/olympiadbench/test": {"question": question, "final_answer": [answer]},
        "allenai/ai2_arc/test": {
            "question": question,
            "choices": {"text": [answer, "0"], "label": ["A", "B"]},
            "answerKey": "A",
        },
        "Idavidrein/gpqa/train": {"Question": question, "Correct Answer": answer}
        | {f"Incorrect Answer {wrong}": str(-wrong) for wrong in (1, 2, 3)},
        "TIGER-Lab/MMLU-Pro/test": {"question": question, "options": ["0", answer], "answer": "B"},
        "openai/openai_humaneval/test": {
            "prompt": f'def plus(a):\n    """Adds {n}."""\n',
            "canonical_solution": f"    return a + {n}\n",
            "test": f"def check(candidate):\n    assert candidate(1) == {n + 1}\n",
            "entry_point": "plus",
        },
        "livecodebench/code_generation_lite/test": {
            "question_content": f"Add two numbers. ({n})",
            "starter_code": "",
            "public_test_cases": json.dumps([{"input": "1 2", "output": "3", "testtype": "stdin"}]),
            "metadata": "{}",
        },
    }


@pytest.fixture
def run_pipeline(launch, tmp_path, bubblewrap):
    hub = tmp_path / "data"
    for n in range(12):
        for name, row in data_sets(n).items():
            if n < 2 or name.split("/")[0] in ("Elliott", "open-r1", "agentica-org"):
                (hub / name).parent.mkdir(parents=True, exist_ok=True)
                with (hub / f"{name}.jsonl").open("a") as file:
                    file.write(json.dumps(row) + "\n")
    for name, family in MODELS.items():
        save_family_twin(family, hub / name, vocab_size=320)
    (tmp_path / "bin").mkdir()
    for program in ("verl-brorl", "python", "torchrun", "hf"):
        command = shlex.join([*launch.python, str(SUPPORT / "small_machine.py"), program])
        (tmp_path / "bin" / program).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        (tmp_path / "bin" / program).chmod(0o755)

    def run_pipeline(script):
        env = {"BRORL_ROOT": str(tmp_path), "PATH": f"{tmp_path}/bin:/usr/local/bin:/usr/bin:/bin"}
        env |= {"FORKED_PYTHON": shlex.join(launch.python), "HF_HUB_OFFLINE": "1"}
        with private_ray([str(ROOT / "examples/pipelines" / script)], tmp_path / "log", env) as process:
            assert process.wait(TIME_LIMIT_S) == 0, (tmp_path / "log").read_text()[-5000:]

    return run_pipeline


def table(path):
    """The benchmarks of each model."""
    rows = csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines())
    return {row["model"]: {name for name in row if row[name] and not name.startswith("comparison ")} for row in rows}


def trained(tmp_path, name):
    return list(read_history(tmp_path / "checkpoints" / name).steps) == [1]


def test_brorl(run_pipeline, tmp_path):
    run_pipeline("brorl.sh")
    models = table(tmp_path / "brorl.csv")
    assert trained(tmp_path, "brorl_fsdp")
    assert list(models) == ["prorl_v2", "brorl_fsdp"]
    assert models["prorl_v2"] == models["brorl_fsdp"] > MATH | {"taco", "reasoning_gym"}


def test_rl_plus(run_pipeline, tmp_path):
    run_pipeline("rl_plus.sh")
    assert trained(tmp_path, "grpo_fsdp")
    assert trained(tmp_path, "rl_plus_fsdp")
    others = {"openai_humaneval", "MMLU-Pro", "livecodebench", "ai2_arc", "gpqa"}
    for name, benchmarks in ("math_benchmarks_bare", MATH), ("other_benchmarks", others):
        models = table(tmp_path / f"rl_plus_{name}.csv")
        assert list(models) == ["grpo_fsdp", "rl_plus_fsdp", "base"]
        assert all(found >= benchmarks for found in models.values())
    assert '"rope_theta": 40000' in (tmp_path / "models/Qwen2.5-Math-7B-16k/config.json").read_text()


def test_sft_then_rl(run_pipeline, tmp_path):
    run_pipeline("sft_then_rl.sh")
    models = table(tmp_path / "sft_then_rl.csv")
    assert trained(tmp_path, "sft_then_rl")
    assert list(models) == ["sft", "sft_then_rl", "base"]
    assert all(found >= MATH for found in models.values())
