import tempfile
from pathlib import Path

import pytest

from support import tiny
from support.launcher import Launcher
from verl_brorl.local_ray import forked_python


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    return tiny.save_inputs(tmp_path_factory.mktemp("inputs"))


@pytest.fixture(scope="session")
def launch(inputs):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, forked_python(Path(folder)) as python:
        yield Launcher(python, inputs)
