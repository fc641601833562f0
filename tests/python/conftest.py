import os
from pathlib import Path

import pytest

# The package runs from the source tree, here and in child processes, on the libraries of a build.
ROOT = Path(__file__).parents[2]
os.environ["MASKFORGE_BUILD_DIR"] = os.path.abspath(
    os.environ.get("MASKFORGE_BUILD_DIR") or ROOT / "build"
)
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(ROOT / "python"), os.environ.get("PYTHONPATH")])
)


@pytest.fixture(scope="session", autouse=True)
def shared_database(tmp_path_factory):
    """Keeps the tests out of the user's database, and lets them share their binaries."""
    os.environ["MASKFORGE_DB"] = str(tmp_path_factory.mktemp("shared") / "kernels.db")
