import tempfile
from pathlib import Path

import pytest

from support import tiny
from support.launcher import Launcher, forked_python


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    tiny.save_model(folder / "model")
    tiny.save_rows(folder / "train.parquet", [tiny.problem(number) for number in range(400)])
    # Two sources, and the first repeats its prompts, as validation files do.
    validation = [tiny.problem(number % 3, "repeated") for number in range(6)]
    tiny.save_rows(folder / "val.parquet", validation + [tiny.problem(number, "single") for number in range(3, 8)])
    return folder


@pytest.fixture(scope="session")
def launch(inputs):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, forked_python(Path(folder)) as python:
        yield Launcher(python, inputs)
