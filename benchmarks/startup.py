"""What the command and the plugin cost before any work. Each figure is the least of five new processes."""

import os
import subprocess
import sys
import time
from pathlib import Path

# With verl's own switch the plugin is left out, so the same process can time both parts.
IMPORTS = """
import time
start = time.perf_counter()
import verl.trainer.ppo.core_algos, hydra, sys
assert "verl_brorl" not in sys.modules
stock = time.perf_counter()
import verl_brorl.plugin
print(stock - start, time.perf_counter() - stock)
"""


def help_seconds():
    start = time.perf_counter()
    subprocess.run([Path(sys.executable).with_name("verl-brorl"), "--help"], check=True, capture_output=True)
    return time.perf_counter() - start


def import_seconds():
    output = subprocess.check_output(
        [sys.executable, "-c", IMPORTS], env=os.environ | {"VERL_USE_EXTERNAL_PLUGINS": "none"}
    )
    return tuple(map(float, output.split()[-2:]))


if __name__ == "__main__":
    print(f"verl-brorl --help: {min(help_seconds() for _ in range(5)):.2f} s")
    stock, plugin = map(min, zip(*(import_seconds() for _ in range(5)), strict=True))
    print(f"importing verl's core_algos and hydra: {stock:.2f} s; the plugin adds {plugin:.3f} s")
