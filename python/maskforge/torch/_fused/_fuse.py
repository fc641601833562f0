"""`fuse` and `unfuse`."""

import collections
import dataclasses
import re

from torch import nn

from ..._errors import InputError
from .. import _changes
from .._layer import BlockSparseLinear
from .._models._swaps import shortfall
from ._architectures import KNOWN, architecture_of
from ._block import FusedBlock, fused_blocks
from ._generate import FastGenerate
from ._weights import separate


@dataclasses.dataclass(frozen=True)
class FusionReport:
    """What `fuse` did, by the blocks' names. It prints as a few lines."""

    fused: list[str]
    skipped: dict[str, str]  # with the reason
    generate: str  # how `generate` will run; empty if the model has none

    def __str__(self) -> str:
        outcomes = dict.fromkeys(self.fused, "fused")
        outcomes |= {name: f"left, since {reason}" for name, reason in self.skipped.items()}
        groups = collections.defaultdict(list)
        for name, outcome in outcomes.items():
            groups[re.sub(r"\d+", "*", name), outcome].append(name)
        lines = [
            f"{names[0] if len(names) == 1 else f'{pattern} ({len(names)})'}: {outcome}"
            for (pattern, outcome), names in groups.items()
        ]
        return "\n".join(lines + ([f"generate: {self.generate}"] if self.generate else []))


def _fuse_block(fused: FusedBlock, uses: collections.Counter[int]) -> str:
    """Returns the obstacle, if there is one. Its layers are then as frozen as they were."""
    block = fused.block
    if "forward" in vars(block):
        return "its forward was replaced"
    own = collections.Counter(
        id(each) for _, each in block.named_parameters(remove_duplicate=False)
    )
    if max(own.values(), default=1) > 1 or any(uses[key] > 1 for key in own):
        return "it shares a parameter"
    thawed = [
        each for each in block.modules() if isinstance(each, BlockSparseLinear) and not each.frozen
    ]
    try:
        for layer in thawed:
            _changes.freeze(layer)
    except InputError as error:
        fused.obstacle = str(error)
    if fused.obstacle or fused.parts() is None:
        for layer in thawed:
            layer.unfreeze()
        return fused.obstacle
    block.forward = fused
    return ""


def fuse(model: nn.Module) -> FusionReport:
    """For inference: has each transformer block that it knows run as four fused products.

    It freezes their block-sparse layers, and makes `generate` fast. The modules and their names
    stay, and there is still one copy of the weights. A call that needs gradients, or more than the
    fused kernels give, runs the block's own code.
    """
    unfuse(model)
    blocks = [
        FusedBlock(name, module, architecture)
        for name, module in model.named_modules()
        if (architecture := architecture_of(module))
    ]
    if not blocks:
        raise InputError(
            f"a {type(model).__name__} has no block to fuse; it knows those of {KNOWN}"
        )
    if wanted := shortfall("transformers"):
        raise InputError(f"fuse needs {wanted}")
    uses = collections.Counter(
        id(each) for module in model.modules() for each in module._parameters.values()
    )
    obstacles = {each.name: _fuse_block(each, uses) for each in blocks}
    skipped = {name: obstacle for name, obstacle in obstacles.items() if obstacle}
    generate = ""
    for module in model.modules():
        if FastGenerate.suits(module):
            vars(module)["generate"] = own = FastGenerate(module)
            generate = own.describe()
    return FusionReport([name for name in obstacles if name not in skipped], skipped, generate)


def unfuse(model: nn.Module) -> None:
    """Undoes `fuse`, and frees the cache that `generate` keeps. The layers stay frozen."""
    for fused in fused_blocks(model):
        del fused.block.forward
        fused.block.apply(separate)
    for module in model.modules():
        if isinstance(vars(module).get("generate"), FastGenerate):
            del module.generate
