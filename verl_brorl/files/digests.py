"""Digests of files that may be too large to read whole."""

import hashlib
import math
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

_BLOCK_BYTES = 16_384


def sampled_digest(files: Sequence[Path], blocks: float = math.inf) -> str:
    """Returns a digest of the files' sizes and of about `blocks` evenly spaced blocks, the first and last included."""
    digest = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size  # NFS may give a stale size until the file is opened
            digest.update(str(size).encode())
            count = min(math.ceil(size / _BLOCK_BYTES), max(2, blocks / len(files)))
            for start in np.linspace(0, max(size - _BLOCK_BYTES, 0), int(count), dtype=np.int64):
                file.seek(start)
                digest.update(file.read(_BLOCK_BYTES))
    return digest.hexdigest()[:16]
