"""The time and memory of one rehearsal, with Qwen's vocabulary of 151,936 tokens. Further flags go to the command."""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import tiny
from support.families import save_family
from verl_brorl.local_ray import MAIN_PPO


def memory(process):
    """Of all its descendants, with each shared page counted once."""
    total = 0
    for member in [process, *process.children(recursive=True)]:
        with suppress(psutil.Error):
            total += member.memory_full_info().pss
    return total


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        model = save_family("r1_distill", Path(name, "model"))
        # The stand-in tokenizer has a token for each byte, so a prompt has about 150.
        prompts = [[{"role": "user", "content": f"{'Think it over. ' * 9}What is {n} + 1?"}] for n in range(600)]
        rows = [
            tiny.problem(n, prompt=prompt, target=f"</think>#### {(n + 1) % 10}") for n, prompt in enumerate(prompts)
        ]
        data = tiny.save_rows(Path(name, "rows.parquet"), rows)
        flags = [f"actor_rollout_ref.model.path={model}", f"data.train_files={data}", f"data.val_files={data}"]
        command = [*MAIN_PPO, "+recipe=brorl_plus", "brorl.rehearse=true", *flags, *sys.argv[1:]]
        start, peak = time.monotonic(), 0
        process = psutil.Popen(command, cwd=name)
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, memory(process))
            with suppress(subprocess.TimeoutExpired, psutil.TimeoutExpired):
                process.wait(1)
    print(f"status {process.returncode}, {time.monotonic() - start:.0f} s, at most {peak / 1e9:.1f} GB")
