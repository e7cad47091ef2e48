"""The lock on an evaluation's folder."""

import errno
import fcntl
import os
import subprocess
import sys
from pathlib import Path

import pytest

from verl_brorl.evaluation.journal import open_journal


def journal():
    return open_journal(Path("eval"), {}, (1, 1), "scorer", dict)


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_it_warns_and_goes_on_where_files_cannot_be_locked(code, monkeypatch, caplog):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    for name in "flock", "lockf":
        monkeypatch.setattr(fcntl, name, refuse)
    with journal():
        assert Path("eval/settings.json").exists()
    assert f"eval cannot be locked ({os.strerror(code)})" in caplog.text


def test_a_process_that_outlives_an_evaluation_does_not_keep_its_folder():
    with journal() as first:  # the child has the file, as a forked engine would
        child = subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE, stdout=first._file)
    with child:
        try:
            with journal() as second:
                assert not second.is_drawn
        finally:
            child.kill()
