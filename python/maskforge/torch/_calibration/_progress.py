"""Progress bars on standard error."""

import sys
from typing import Any


def progress_bar(title: str, total: int, unit: str, is_shown: bool) -> Any:
    """A log file gets a line only now and then."""
    from tqdm import tqdm

    pause = 0.1 if sys.stderr.isatty() else 10
    return tqdm(desc=title, total=total, unit=unit, mininterval=pause, disable=not is_shown)
