"""Writing files so that a failure or a kill spoils nothing that was there."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from verl_brorl.errors import UsageError


def check_output(path: Path, suffixes: tuple[str, ...], any_case: bool = True) -> None:
    """Refuses an output path that has none of the suffixes or cannot be written, before any work is done.

    Asking for a suffix also keeps a slip from overwriting a run log.
    """
    if (path.suffix.lower() if any_case else path.suffix) not in suffixes or path.is_dir():
        raise UsageError(f"cannot write to {path}: name a file that ends in {' or '.join(suffixes)}")
    folder = next(folder for folder in path.absolute().parents if folder.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise UsageError(f"cannot write to {path}: {folder} is not a folder that you may write in")


@contextmanager
def atomic_output(path: Path) -> Iterator[Path]:
    """Yields a temporary path to write to, which replaces `path` atomically if the block ends without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=path.parent, prefix=".") as folder:
        yield (draft := Path(folder, path.name))
        sync(draft)
        draft.replace(path)


def write_atomically(path: Path, content: bytes) -> None:
    """Writes the bytes to a temporary file and renames it to `path`, so that no reader sees a part."""
    with atomic_output(path) as draft:
        draft.write_bytes(content)


def append_lines(path: Path, lines: bytes) -> None:
    """Appends the lines in one write, which starts on a new line even if a kill has torn the file's last."""
    with path.open("a+b") as file:
        file.seek(max(file.tell() - 1, 0))
        ends_torn = file.read(1) not in (b"", b"\n")
        file.write(b"\n" + lines if ends_torn else lines)


def sync(path: Path) -> None:
    """Waits until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # the file system has no such call
            raise
    finally:
        os.close(descriptor)
