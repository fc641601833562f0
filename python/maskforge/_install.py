"""Where the native parts are: maskforge's own, and NVIDIA's libraries from wheels."""

import ctypes
import functools
import os
import sys
from pathlib import Path

# For each library: its variable, the stem of its file, and its folder in CUDA 12's wheels.
_CUDA_LIBRARIES = (
    ("MASKFORGE_NVRTC", "libnvrtc.so", "cuda_nvrtc"),
    ("MASKFORGE_CUBLASLT", "libcublasLt.so", "cublas"),
)


def _own_file(pattern: str) -> Path:
    root = Path(os.environ.get("MASKFORGE_BUILD_DIR") or Path(__file__).parent).absolute()
    for file in root.glob(pattern):
        return file
    raise FileNotFoundError(
        f"there is no {root / pattern}; install the package with pip, or build maskforge and set "
        "MASKFORGE_BUILD_DIR to the build folder"
    )


def library_path() -> Path:
    return _own_file("lib*/libmaskforge.so")


def command_path() -> Path:
    """The `maskforge` command that belongs to this package."""
    use_cuda_wheels()
    return _own_file("bin/maskforge")


def _driver_major() -> int:
    """The newest major version of CUDA that the driver runs, or 0. It does not start CUDA."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return 0
    return version.value // 1000


def find_cuda_wheels(driver_major: int) -> dict[str, Path]:
    """The newest libraries on the import path that the driver can run, by their variable."""
    found: dict[str, Path] = {}
    for major in range(min(driver_major, 13), 11, -1):
        for variable, stem, own_folder in _CUDA_LIBRARIES:
            folder = own_folder if major == 12 else f"cu{major}"
            for entry in sys.path:
                file = Path(entry, "nvidia", folder, "lib", f"{stem}.{major}").absolute()
                if os.path.isfile(file):
                    found.setdefault(variable, file)
    return found


@functools.cache
def use_cuda_wheels() -> None:
    """Sets variables, and not options, since the tuner's processes must find the libraries too."""
    for variable, file in find_cuda_wheels(_driver_major()).items():
        os.environ.setdefault(variable, str(file))
