"""The `maskforge` command."""

import os
import signal
import sys

from ._install import command_path


def main() -> None:
    command = str(command_path())
    # Python ignores these, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(command, [command, *sys.argv[1:]])


if __name__ == "__main__":
    main()
