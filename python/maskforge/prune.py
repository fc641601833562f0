"""Prunes a Hugging Face language model with a text, and saves it. docs/pruning.md is the manual."""

import argparse
import math
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from ._errors import Error, InputError

_PROGRESS = ".progress"  # within the output folder


def _block(text: str) -> tuple[int, int]:
    sides = text.split("x")
    if len(sides) > 2 or not all(side.isdecimal() and int(side) > 0 for side in sides):
        raise argparse.ArgumentTypeError(f"{text!r} is no block; use such as 32 or 64x16")
    return int(sides[0]), int(sides[-1])


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m maskforge.prune", description=__doc__)
    add = parser.add_argument
    add("model", metavar="MODEL", help="a causal language model: a name on the hub, or a folder")
    add("--text", type=Path, required=True, metavar="FILE", help="UTF-8 text to calibrate with")
    add("-o", "--output", type=Path, required=True, metavar="FOLDER", help="a new or empty one")
    add("--block", type=_block, default=(32, 32), help="32 by default, or such as 64x16")
    goal = parser.add_mutually_exclusive_group().add_argument
    goal("--density", type=float, help="the share of each layer's blocks that stays")
    goal("--max-perplexity", type=float, metavar="P", help="find the lowest density within it")
    add("--pattern", choices=["2:4"], help="also zero two of every four values")
    add("--scope", choices=["layer", "global"], default="layer", help="where the density holds")
    add("--include", action="append", metavar="PATTERN", help="layers to prune; by default all")
    add("--exclude", action="append", default=[], metavar="PATTERN", help="layers to leave dense")
    add("--permute", choices=["none", "inner", "residual"], default="inner", help="which channels")
    add("--distill", type=float, metavar="SECONDS", help="then train on the text for so long")
    add("--held-out", type=Path, metavar="FILE", help="to measure on; by default --text's last 1/8")
    add("--tokens", type=int, help="to calibrate with; by default 8 for each input of a layer")
    add("--window", type=int, default=256, help="tokens in a sequence; 256 by default")
    add("--device", help="by default the first GPU, else the CPU")
    add("--dtype", choices=["float32", "bfloat16", "float16"], help="by default the checkpoint's")
    options = parser.parse_args(arguments)
    if options.density is None and options.max_perplexity is None and not options.pattern:
        parser.error("give --density, --max-perplexity or --pattern")
    if options.density is not None and not 0 <= options.density <= 1:
        parser.error(f"--density is {options.density}, but must be from 0 to 1")
    if options.pattern and options.block[1] % 4:
        parser.error(f"2:4 needs blocks whose width is a multiple of 4, and not {options.block[1]}")
    for name, least in (("max_perplexity", 1), ("distill", 0), ("tokens", 0), ("window", 2)):
        if (value := getattr(options, name)) is not None and not least < value < math.inf:
            parser.error(f"--{name.replace('_', '-')} is {value}, but must be above {least}")
    return options


def _check_output(folder: Path) -> None:
    """It may hold an interrupted run, which `sparsify` compares with this one."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is no folder")
    others = sorted(each.name for each in folder.glob("*") if each.name != _PROGRESS)
    if others:
        raise InputError(f"{folder} already holds {others[0]}; name a new or empty folder")
    nearest = next(each for each in (folder, *folder.absolute().parents) if each.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"cannot write in {nearest}; name another output folder")


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parse(arguments)
    try:
        _check_output(options.output)
        try:
            from .torch._calibration._language_model import prune_language_model
        except ModuleNotFoundError as error:
            raise Error(f"{error.name} is missing; install maskforge[transformers]") from None
        print(prune_language_model(options, options.output / _PROGRESS))
    except (Error, OSError) as error:
        print(f"maskforge.prune: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print("maskforge.prune: interrupted; the same command goes on from here", file=sys.stderr)
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
