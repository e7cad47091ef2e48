"""A wheel built from the source distribution trains from another directory, in processes that each start anew."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from support.launcher import Launcher

ROOT = Path(__file__).parents[2]


@pytest.mark.e2e
def test_the_wheel_trains(inputs, tmp_path):
    source, environment = tmp_path / "source", tmp_path / "environment"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "runs", "build", "dist", "*.egg-info"))
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source], check=True)
    shutil.rmtree(source)
    venv.create(environment, symlinks=True)
    python, (site,), (wheel,) = (
        environment / "bin/python",
        environment.glob("lib/*/site-packages"),
        tmp_path.glob("*.whl"),
    )
    subprocess.run([sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", wheel], check=True)
    # Borrows the dependencies, which take minutes to install. A plain path does not activate the editable install.
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    with (site / "verl_brorl/recipes/brorl_plus.yaml").open("a") as recipe:
        recipe.write("\ntrainer:\n  experiment_name: from_the_wheel\n")

    run = Launcher([str(python)], inputs)(tmp_path / "run", "brorl_plus")
    assert "from_the_wheel" in run.log
    assert run.log.count("recipe:        brorl_plus, cpu, in sync mode") == 1
    assert run.metrics[2]["brorl/expert/used_share"] == 1
    assert run.metrics[2]["actor/grad_norm"] > 0
