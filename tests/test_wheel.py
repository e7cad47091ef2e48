import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_recipes_work_from_a_wheel_in_another_directory(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info"))
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, source], check=True)
    shutil.rmtree(source)
    # The mark tells the wheel's copy from that of an editable install.
    with (site / "verl_brorl/recipes/cpu.yaml").open("a") as recipe:
        recipe.write("\nfrom_the_wheel: true\n")
    command = [sys.executable, "-m", "verl.trainer.main_ppo", "+recipe=[brorl_plus,cpu]", "--cfg", "job"]
    env = os.environ | {"PYTHONPATH": str(site), "VERL_PLATFORM": "cpu"}
    config = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, check=True).stdout
    assert "from_the_wheel: true" in config
    assert "share: 0.125" in config
