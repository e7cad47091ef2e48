"""An expert that calls a tool twice, through main_ppo and verl's tool_agent, against a step in plain torch."""

import math
import shlex
from functools import partial

import pytest
import torch

from support import tiny
from support.launcher import SUPPORT
from support.oracle import PLAIN_SGD, Method, model_after
from verl_brorl.cli import main
from verl_brorl.run_log import read_history

pytestmark = [pytest.mark.e2e, pytest.mark.slow]

LIMIT, ROLLOUT = 32, "actor_rollout_ref.rollout"
TAUGHT = [0.1 + 0.03 * place for place in range(23)]  # the teacher's probability of each token that the expert wrote


def turns(number):
    return [f"##{number}+0##", f"{number}", f"##{number}+1##", f"{number + 1}", f"#### {number + 1}"]


def statistics(model, row, masked=True):
    """The oracle's, with an expert's turns laid out by hand. The template ends a tool's output with a question mark."""
    numbers = {character: index + 1 for index, character in enumerate(tiny.CHARACTERS)} | {"$": 0}
    text = row["output"] + "$" * (len(row["output"]) < LIMIT)
    own = [True] * len(text)
    if row["is_expert"]:
        parts = [part + "$?"[place % 2] for place, part in enumerate(turns(int(row["input"][0])))]
        text, own = "".join(parts), [not (masked and place % 2) for place, part in enumerate(parts) for _ in part]
        assert text.replace("$", "") == row["output"]
    prompt, response = [numbers[c] for c in row["input"]], [numbers[c] for c in text]
    # verl gives the model the tokenizer's pad token, here the EOS between turns, whose embedding then gets no gradient.
    model.get_input_embeddings().padding_idx = 0
    probs = model(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1].softmax(-1)
    return probs[range(len(response)), response][own], -(probs * probs.log()).sum(-1)[own]


@pytest.mark.parametrize(
    "sharing", [(), ("brorl.share_prompts=true", "trainer.n_gpus_per_node=2")], ids=["plain", "shared"]
)
def test_an_expert_with_two_tool_calls_matches_the_oracle(launch, tmp_path, sharing):
    rows = []
    for number in range(4):
        trace = [{"role": ("assistant", "tool")[at % 2], "content": text} for at, text in enumerate(turns(number))]
        taught = [math.log(p) for p in TAUGHT] if number == 1 else None
        agent = "single_turn_agent" if number == 3 else "tool_agent"
        rows.append(tiny.problem(number, target=trace, taught=taught, agent_name=agent))
    run = launch(
        tmp_path,
        "rl_plus",
        *PLAIN_SGD,
        f"data.train_files={tiny.save_rows(tmp_path / 'train.parquet', rows)}",
        f"data.max_response_length={LIMIT}",
        f"{ROLLOUT}.multi_turn.function_tool_path={SUPPORT}/adding_tool.py",
        f"{ROLLOUT}.multi_turn.format=hashes",
        "brorl.expert.log_probs_key=taught",
        "actor_rollout_ref.actor.ppo_mini_batch_size=4",
        "actor_rollout_ref.actor.loss_agg_mode=token-mean",  # its denominator must leave the tool's output out too
        "trainer.total_training_steps=1",
        *sharing,
    )
    experts, metrics = [row for row in run.rows(1) if row["is_expert"]], run.metrics[1]
    teacher = {row["output"]: torch.tensor(TAUGHT) for row in experts if row["input"][0] == "1"}
    error = Method(token_mean=True, teacher=teacher, statistics=statistics).error(run, 1)
    padded = {text: torch.cat([p[:8], torch.ones(2), p[8:16], torch.ones(2), p[16:]]) for text, p in teacher.items()}
    unmasked = Method(token_mean=True, teacher=padded, statistics=partial(statistics, masked=False)).error(run, 1)
    print(f"error {error:.2g}, and {unmasked:.2g} with the tool's output trained on")
    assert error < 1e-4
    assert ("share_prompts has passed its check" in run.log) == bool(sharing)
    assert unmasked > 1e-3

    assert (metrics["brorl/expert/used"], metrics["brorl/expert/no_tools"], len(run.rows(1))) == (3, 1, 32)
    p = torch.cat([statistics(model_after(run, 0), row)[0] for row in experts]).detach()
    assert metrics["brorl/expert/exploration_weight"] == pytest.approx((1 - p).sqrt().mean().item(), rel=1e-4)


def test_the_command_that_evaluate_gives_scores_a_tool_agents_rows(launch, tmp_path, capsys):
    data = tiny.save_rows(tmp_path / "tools.parquet", [tiny.problem(n, agent_name="tool_agent") for n in range(3)])
    assert main(["evaluate", str(launch.inputs / "model"), str(data), "--out", str(tmp_path / "eval")]) == 2
    flags = capsys.readouterr().err.partition("YOUR_FLAGS")[2]
    for name, value in {"MODEL": launch.inputs / "model", "FOLDER": tmp_path, "SAMPLES": 4}.items():
        flags = flags.replace(name, str(value))
    tools = [
        f"{ROLLOUT}.multi_turn.{flag}" for flag in (f"function_tool_path={SUPPORT}/adding_tool.py", "format=always")
    ]
    run = launch(tmp_path, "rl_plus", *tools, "data.max_response_length=200", *shlex.split(flags))
    assert [count.samples for count in read_history(tmp_path).validations[0]] == [4] * 3
    assert run.metrics[0]["val-aux/num_turns/max"] > 2
