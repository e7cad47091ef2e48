import pytest
import torch

from verl_brorl.training.state import checkpoints as folders


def make_run(folder, whole, half_written=(), marker=None):
    for step in (*whole, *half_written):
        (folder / f"global_step_{step}/actor").mkdir(parents=True)
        (folder / f"global_step_{step}/brorl.json").touch()
        if step in whole:
            (folder / f"global_step_{step}/data.pt").touch()
    (folder / "latest_checkpointed_iteration.txt").write_text(str(max(whole) if marker is None else marker))
    return folder


def steps_in(folder):
    return sorted(int(path.name.rpartition("_")[2]) for path in folder.glob("global_step_*"))


@pytest.mark.parametrize(
    ("run", "keep", "steps", "left"),
    [
        ({"whole": (2, 9, 10)}, 1, range(11), [10]),
        ({"whole": (2, 9, 10)}, 2, range(11), [9, 10]),
        ({"whole": (2, 4), "half_written": (3, 5)}, 2, range(6), [2, 4]),
        ({"whole": (2, 4, 6), "marker": 4}, 1, range(7), [4, 6]),  # 6 is still being saved asynchronously
        ({"whole": (2, 4, 6, 8)}, 1, range(5), [4, 6, 8]),  # the run went back to step 4
        ({"whole": (2, 3, 6)}, 1, (3, 6), [2, 6]),  # 2 is another run's
    ],
)
def test_which_checkpoints_are_left(tmp_path, run, keep, steps, left):
    folders.remove_old(make_run(tmp_path, **run), "actor", keep, steps)
    assert steps_in(tmp_path) == left


def test_a_critic_and_the_users_own_files_stay(tmp_path):
    make_run(tmp_path, (1, 2, 3))
    for name in ("global_step_1/exported", "global_step_2/critic"):
        (tmp_path / name).mkdir()
    folders.remove_old(tmp_path, "actor", 1, range(4))
    assert [path.name for path in (tmp_path / "global_step_1").iterdir()] == ["exported"]
    assert {path.name for path in (tmp_path / "global_step_2").iterdir()} == {"critic", "data.pt", "brorl.json"}


@pytest.mark.parametrize(("whole", "latest"), [((7,), 7), ((), None)])
def test_a_marker_that_a_kill_left_empty_is_mended(tmp_path, whole, latest):
    folders.mend_marker(make_run(tmp_path, whole, half_written=(8,), marker=""))
    assert [int(marker.read_text()) for marker in tmp_path.glob("*.txt")] == list(whole)
    assert folders.latest_step(tmp_path) == latest


@pytest.mark.parametrize("size", [1, 10**6])
def test_torchs_errors_on_a_full_disk_are_recognised(size):
    with pytest.raises(RuntimeError) as error:
        torch.save(torch.zeros(size), "/dev/full")
    assert folders.tells_of_a_full_disk(error.value)
    assert not folders.tells_of_a_full_disk(PermissionError(13, "Permission denied"))
