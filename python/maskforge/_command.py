"""Starts the `maskforge` command so that it cannot outlive this process."""

import os
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from ._install import command_path


@contextmanager
def started(
    arguments: Sequence[str | Path], output: IO[bytes] | int = subprocess.PIPE
) -> Iterator["subprocess.Popen[str]"]:
    """Waits for the command at the end, or kills it on an exception.

    Linux also kills it when the thread that started it ends, which is why that thread waits here.
    """
    program = command_path()  # may set variables
    with subprocess.Popen(
        [program, *arguments],
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=subprocess.PIPE,
        errors="replace",
        env={**os.environ, "MASKFORGE_PARENT": str(os.getpid())},
    ) as process:
        try:
            yield process
        except BaseException:
            process.kill()
            raise
