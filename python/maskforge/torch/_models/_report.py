"""What `sparsify` did, as a short table."""

import collections
import dataclasses
import functools
import math
import re
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence

from torch import nn

from ..._mask import Mask
from .._calibration._quality import Quality
from .._tracking._module import HeldModule
from ._speed import Speed

_LARGE = 0.01  # of all parameters


@dataclasses.dataclass(frozen=True)
class Pruned:
    """One weight. Tied layers have the same."""

    mask: Mask
    norm: float | None = None  # of the dense weight
    kept_norm: float | None = None

    def dropped(self, taps: int = 1, channels: int | None = None) -> int:
        """The values outside its blocks. A convolution's mask is ragged after each tap."""
        (rows, cols), (height, width) = self.mask.shape, self.mask.block
        down, across = divmod(self.mask._places(), self.mask.grid[1])
        cols, across = channels or cols, across % (self.mask.grid[1] // taps)
        sides = (rows - down * height).clip(max=height), (cols - across * width).clip(max=width)
        return rows * taps * cols - int((sides[0] * sides[1]).sum())


def _pattern(name: str) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)


def grouped(
    names: Iterable[str], kind: Callable[[str], Hashable] = _pattern
) -> dict[str, list[str]]:
    """Names of one kind that differ only in their numbers, under a title such as "h.*.mlp (6)"."""
    groups = collections.defaultdict(list)
    for name in names:
        groups[_pattern(name), kind(name)].append(name)
    uses = collections.Counter(pattern for pattern, _ in groups)
    titled = {}
    for (pattern, _), own in groups.items():
        title = (
            f"{pattern} ({len(own)})" if uses[pattern] == 1 else f"{own[0]} and {len(own) - 1} more"
        )
        titled[title if len(own) > 1 else own[0]] = own
    return titled


def columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """The first is set flush left, and the others flush right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    ]


def other_weights(model: nn.Module, skipped: Collection[str], parameters: int) -> dict[str, str]:
    """A converted model's large dense weights that no skipped layer has, each with the reason."""
    parents = {name.rpartition(".")[0] for name in skipped}
    found = {}
    for path, module in model.named_modules():
        if path in skipped or isinstance(module, HeldModule):
            continue
        for key, weight in module.named_parameters(recurse=False):
            name = path if key == "weight" and path else f"{path}.{key}".removeprefix(".")
            # A module such as an LSTM holds the weights of the layers that it is skipped as.
            is_named = name in skipped or (path in parents and re.search("weight|proj", key))
            if weight.ndim > 1 and not is_named:
                found[name] = weight.numel(), module
    return {
        name: f"it belongs to {type(found[name][1]).__name__}, which is no linear layer"
        for names in grouped(found).values()
        if sum(found[name][0] for name in names) >= _LARGE * parameters
        for name in names
    }


@dataclasses.dataclass(frozen=True)
class Report:
    """What `sparsify` did, by the layers' names. It prints as a table.

    Attributes:
        skipped: The layers that stay dense, with the reason.
        other_weights: The same for large weights of other modules, such as embeddings.
        folded: The batch norms that are gone, each with the convolution that took it in.
        parameters_before, parameters_after: Of the whole model. Zeros within blocks count.
        quality: With calibration, the loss and the outputs' error on the held-out calls.
        notes: How it pruned, and what to beware of.
    """

    converted: dict[str, Mask]
    skipped: dict[str, str]
    _: dataclasses.KW_ONLY
    folded: dict[str, str] = dataclasses.field(default_factory=dict)
    other_weights: dict[str, str] = dataclasses.field(default_factory=dict)
    parameters_before: int = 0
    parameters_after: int = 0
    quality: Quality | None = None
    notes: tuple[str, ...] = ()
    _weights: Mapping[str, Pruned] = dataclasses.field(default_factory=dict, repr=False)
    _speed: Speed | None = dataclasses.field(default=None, repr=False, compare=False)

    @functools.cached_property
    def speedup(self) -> float | None:
        """Over dense, of a layer of the shape that holds the most weights, frozen but untuned.

        It is measured when first read, as by printing. None if no density was chosen.
        """
        return self._speed.measure() if self._speed else None

    def _row(self, title: str, names: Sequence[str]) -> list[str]:
        weights = [self._weights.get(name) or Pruned(self.converted[name]) for name in names]
        mask, density = weights[0].mask, sum(each.mask.density for each in weights) / len(weights)
        norm = math.hypot(*(each.norm or 0 for each in weights))
        kept = math.hypot(*(each.kept_norm or 0 for each in weights))
        sides = ("{}x{}".format(*each) for each in (mask.shape, mask.block))
        return [title, *sides, f"{density:.1%}", f"{kept / norm:.1%}" if norm else "-"]

    def _lines(self) -> Iterator[str]:
        masks, dense = self.converted, self.other_weights | self.skipped
        if groups := grouped(masks, lambda name: (masks[name].shape, masks[name].block)):
            header = ["Layers", "Shape", "Block", "Stored", "Norm kept"]
            yield from columns([header, *(self._row(*group) for group in groups.items())])
        for title, names in grouped(dense, lambda name: _pattern(dense[name])).items():
            yield f"{title} skipped: {dense[names[0]]}"
        counts = f"{len(masks)} converted, {len(self.skipped)} skipped"
        if self.parameters_before:
            share = self.parameters_after / self.parameters_before
            counts += f"; {share:.1%} of {self.parameters_before:,} parameters are left"
        yield counts
        if self.folded:
            yield f"{len(self.folded)} batch norms are folded in; fold_norms=False keeps them"
        if self.quality:
            yield str(self.quality)
        yield from self.notes
        if self._speed and self.speedup is not None:
            yield self._speed.describe(self.speedup)

    def __str__(self) -> str:
        return "\n".join(self._lines())
