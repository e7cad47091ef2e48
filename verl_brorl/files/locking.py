"""The lock that keeps a second writer out of a folder."""

import errno
import fcntl
import logging
from pathlib import Path
from typing import IO, Any

from verl_brorl.errors import UsageError

logger = logging.getLogger(__name__)


def lock(file: IO[Any], writer: str, refusal: str) -> None:
    """Takes an exclusive lock on the file, or raises `UsageError(refusal)` if another process has it.

    On a file system without locks it only warns, naming the `writer`. The lock lasts until this process ends or closes
    any handle of the file. No forked process inherits it.
    """
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            raise UsageError(refusal) from None
        folder = Path(file.name).parent
        logger.warning(
            "%s cannot be locked (%s), so nothing keeps a second %s out of it.", folder, error.strerror, writer
        )
