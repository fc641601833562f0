"""Running a model up to a layer again and again, at the cost of the block that holds the layer.

A block is a member of a stack, such as a transformer's list of layers. Every run starts from the
model's own `forward`, so no architecture needs to be known. Finished blocks are skipped: they all
return the stored output of the last one. `find_blocks` checks that this changes no layer's input.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ._calls import agrees, map_tensors, run
from ._survey import Usage
from ._watching import Forwards, ResidualWatch, Stop, input_of, replaced

_MEMO_BYTES = 2**30  # of layers' outputs within the present block
_SAMPLE = 4096  # values of each layer's input, by which replays are checked


@dataclasses.dataclass(frozen=True, eq=False)
class Block:
    module: nn.Module
    stack: nn.Module
    usages: list[Usage]


@dataclasses.dataclass
class Fit:
    """A pruned layer. The weight is in the dense model's order of channels, and the grid is not."""

    weight: Tensor
    bias: Tensor | None
    grid: Tensor


class Replay:
    """The model on a list of calls.

    Args:
        fits: For a model that is being pruned: those so far, with which its layers compute.
    """

    def __init__(
        self,
        model: nn.Module,
        calls: Sequence[Any],
        usages: Sequence[Usage],
        fits: Mapping[Usage, Fit] | None = None,
        memoize: bool = True,
    ) -> None:
        self.model, self.calls, self._fits = model, calls, fits
        self._memo_limit = _MEMO_BYTES if memoize else 0
        self._is_final = True  # whether all that has run so far in this pass will stay as it is
        self.watch = ResidualWatch()
        self._layers = {module: usage for usage in usages for module in usage.tie.modules.values()}
        self._skipped: list[Block] = []
        self._outputs: dict[nn.Module, list[Any]] = {}  # of each stack, for each call
        self._memo: dict[tuple[Usage, int], Tensor] = {}
        self._memo_bytes = 0

    def compute(self, module: nn.Module, x: Tensor) -> Tensor:
        fit = (self._fits or {}).get(self._layers[module])
        if fit is None:
            self._is_final &= self._fits is None
            y: Tensor = type(module).forward(module, x)
            return y
        bias: Any = module.bias if fit.bias is None else fit.bias
        return nn.functional.linear(x, fit.weight.to(x.device), bias)

    def output(self, number: int, module: nn.Module, *arguments: Any, **keywords: Any) -> Tensor:
        """As `compute`, but a layer that runs once is computed once, while there is room."""
        usage, x = self._layers[module], input_of(arguments, keywords)
        known = self._memo.get((usage, number))
        if known is not None and known.shape[:-1] == x.shape[:-1]:
            return known.clone()
        y = self.compute(module, x)
        if usage.runs_once and self._is_final and self._memo_bytes + y.nbytes <= self._memo_limit:
            self._memo[usage, number] = y.clone()
            self._memo_bytes += y.nbytes
        return y

    def _stored(self, stack: nn.Module, number: int, *_: Any, **__: Any) -> Any:
        return map_tensors(torch.clone, self._outputs[stack][number])

    def run(self, number: int, forwards: Forwards, until: Block | None = None) -> Any:
        """The output of the block or the model, or None if one of `forwards` raised `Stop`."""
        own: dict[nn.Module, Any] = {
            module: functools.partial(self.output, number, module) for module in self._layers
        }
        for block in self._skipped:
            own[block.module] = functools.partial(self._stored, block.stack, number)
        results = []

        def finish(module: nn.Module, arguments: Any, output: Any) -> None:
            results.append(output)
            raise Stop

        self.watch, self._is_final = ResidualWatch(), True
        with contextlib.ExitStack() as stack:
            if until:
                stack.enter_context(until.module.register_forward_hook(finish))
            with replaced({**own, **forwards}), self.watch, contextlib.suppress(Stop):
                output = run(self.model, self.calls[number])
                return None if until else output
        return results[0] if results else None

    def finish(self, block: Block) -> None:
        """From now on the block is skipped."""
        outputs = self._outputs.setdefault(block.stack, [None] * len(self.calls))
        for number in range(len(self.calls)):
            if (output := self.run(number, {}, block)) is not None:
                outputs[number] = output
        self._skipped.append(block)
        self._memo, self._memo_bytes = {}, 0


def _candidates(module: nn.Module, usages: Sequence[Usage]) -> Iterator[Block]:
    """The members of the outermost stacks whose members share no weight."""
    blocks = []
    if isinstance(module, nn.ModuleList | nn.Sequential):
        for child in module:
            inside = set(child.modules())
            held = [each for each in usages if inside & set(each.tie.modules.values())]
            if held:
                blocks.append(Block(child, module, held))
    held = [usage for block in blocks for usage in block.usages]
    if len(blocks) > 1:
        if len(set(held)) == len(held):
            yield from blocks
        return
    for child in module.children():
        yield from _candidates(child, usages)


def _inputs(replay: Replay, until: Block | None, usages: Sequence[Usage]) -> dict[Usage, Tensor]:
    """A sample of each layer's inputs."""
    samples: dict[Usage, list[Tensor]] = {}

    def note(usage: Usage, module: nn.Module, *arguments: Any, **keywords: Any) -> Tensor:
        x = input_of(arguments, keywords)
        samples.setdefault(usage, []).append(x.flatten()[:: x.numel() // _SAMPLE | 1].clone())
        return replay.compute(module, x)

    forwards = {
        module: functools.partial(note, usage, module)
        for usage in usages
        for module in usage.tie.modules.values()
    }
    replay.run(0, forwards, until)
    return {usage: torch.cat(own) for usage, own in samples.items()}


def _can_skip(
    model: nn.Module, call: Any, usages: Sequence[Usage], blocks: Sequence[Block]
) -> bool:
    replay = Replay(model, [call], usages)
    wanted, left = _inputs(replay, None, usages), list(usages)
    if not all(any(usage in wanted for usage in block.usages) for block in blocks):
        return False
    for block in (*blocks, None):
        if not left:
            break
        got = _inputs(replay, block, left)
        due = [each for each in (block.usages if block else left) if each in wanted]
        if not all(each in got for each in due):
            return False
        if not all(agrees(x, wanted.get(usage, x[:0]), x.dtype) for usage, x in got.items()):
            return False
        if block:
            replay.finish(block)
            left = [each for each in left if each not in block.usages]
    return True


def find_blocks(model: nn.Module, call: Any, usages: Sequence[Usage]) -> list[Block]:
    """The blocks that can be skipped once they are finished, in the order in which they run."""
    position = {usage: number for number, usage in enumerate(usages)}
    blocks = sorted(_candidates(model, usages), key=lambda block: position[block.usages[0]])
    try:
        return blocks if blocks and _can_skip(model, call, usages, blocks) else []
    except (RuntimeError, ValueError, TypeError, IndexError, AttributeError, AssertionError):
        return []  # the model's own code refused what a skipped block returned
