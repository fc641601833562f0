"""Replacing a file whole or not at all."""

import contextlib
import errno
import fcntl
import glob
import os
import secrets
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from ... import _native
from ..._errors import InputError


def _remove_abandoned(folder: Path, prefix: str) -> None:
    """A writer locks its file before it writes, and a killed one holds no lock."""
    for partial in folder.glob(f"{glob.escape(prefix)}*.partial"):
        with contextlib.suppress(OSError), partial.open("r+b") as stream:
            fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.fstat(stream.fileno()).st_size > 0:
                partial.unlink()


@contextlib.contextmanager
def replacing(file: _native.Path) -> Iterator[BinaryIO]:
    """Keeps the file's mode, and a symbolic link to it.

    The new file has no name until it is whole, so a killed writer leaves nothing. Where the file
    system cannot do that, as NFS cannot, the next writer removes what was left.
    """
    target = Path(os.path.realpath(file))
    if target.exists() and not target.is_file():
        raise InputError(f"{file} is no regular file")
    prefix = f".{target.name[:50]}."
    partial = target.with_name(f"{prefix}{secrets.token_hex(8)}.partial")
    _remove_abandoned(target.parent, prefix)
    try:
        descriptor, is_named = os.open(target.parent, os.O_TMPFILE | os.O_WRONLY, 0o666), False
    except OSError as error:
        if error.errno not in (errno.EOPNOTSUPP, errno.EISDIR):
            raise
        descriptor, is_named = os.open(partial, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o666), True
    try:
        with open(descriptor, "wb") as stream:
            with contextlib.suppress(OSError):  # a file system may have no locks
                fcntl.flock(stream, fcntl.LOCK_EX)
            if target.exists():
                old = target.stat()
                with contextlib.suppress(OSError):  # only a member may give it the group
                    os.fchown(descriptor, -1, old.st_gid)
                os.fchmod(descriptor, stat.S_IMODE(old.st_mode))
            yield stream
            stream.flush()
            os.fsync(descriptor)
            if not is_named:
                # With a folder's descriptor this is linkat, which follows the link in /proc.
                os.link(f"/proc/self/fd/{descriptor}", partial, src_dir_fd=descriptor)
            os.replace(partial, target)
    finally:
        partial.unlink(missing_ok=True)
