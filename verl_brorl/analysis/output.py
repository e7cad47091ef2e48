"""Writing a page or a plot whole or not at all."""

from pathlib import Path
from tempfile import TemporaryDirectory

from verl_brorl.errors import UsageError


def check_output(path: Path, suffixes: tuple[str, ...]) -> None:
    """Refuses a bad path before the work is done. Asking for a suffix also keeps a slip from overwriting a run log."""
    if path.suffix.lower() not in suffixes or path.is_dir():
        raise UsageError(f"cannot write to {path}: name a file that ends in {' or '.join(suffixes)}")


def write_whole(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=path.parent, prefix=".") as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(content)
        draft.replace(path)
