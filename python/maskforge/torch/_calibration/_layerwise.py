"""Fitting layer after layer, on the pruned model's inputs, to the dense model's outputs."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..._errors import Error
from ._calls import token_rows, widened
from ._pattern import Pattern
from ._permutation import Permutation
from ._products import product
from ._replay import Block, Fit, Replay
from ._resume import Store
from ._solver import Hessian, solve
from ._stand_ins import ExpertTie
from ._survey import Usage
from ._watching import Stop, input_of

# Short calls are gathered, since each product also reads and writes its sums.
_TOKENS_AT_ONCE = 2048


class _Moments:
    """Of the input that some layers share, with itself and with each layer's target."""

    def __init__(self, stage: Sequence[Usage]) -> None:
        self.tokens = 0
        self._is_centred = stage[0].bias is not None
        self._pending: list[list[Tensor]] = []
        self._shifts: list[Tensor] = []  # the first means, so that the sums do not cancel
        self._sums: list[Tensor] = []
        self._products: list[Tensor] = []

    def add(self, x: Tensor, targets: Sequence[Tensor]) -> None:
        if len(x):
            self._pending.append([x, *targets])
        if sum(len(each[0]) for each in self._pending) >= _TOKENS_AT_ONCE:
            self._flush()

    def _flush(self) -> None:
        if not self._pending:
            return
        parts = [widened(torch.cat(each)) for each in zip(*self._pending, strict=True)]
        self._pending = []
        if not self.tokens:
            self._shifts = [each.mean(0) * self._is_centred for each in parts]
            self._sums = [torch.zeros_like(each) for each in self._shifts]
            self._products = [each.new_zeros(each.shape[1], parts[0].shape[1]) for each in parts]
        self.tokens += len(parts[0])
        columns = [part.sub_(shift).T for part, shift in zip(parts, self._shifts, strict=True)]
        inputs = columns[0] = columns[0].contiguous()
        with torch.autocast(inputs.device.type, enabled=False):
            for own, total, products in zip(columns, self._sums, self._products, strict=True):
                total += own.sum(1)
                products += product(own, inputs)

    def finish(self) -> list[tuple[Tensor, Tensor]]:
        """The mean and the moments with the input: for the input, and then for each target."""
        self._flush()
        offsets = [total / self.tokens * self._is_centred for total in self._sums]
        return [
            (shift + offset, products.div_(self.tokens).addr_(offset, offsets[0], alpha=-1))
            for shift, offset, products in zip(self._shifts, offsets, self._products, strict=True)
        ]


@dataclasses.dataclass
class _Seen:
    """In one call: the stage's input, and each layer's output, for every time that they ran."""

    inputs: list[Tensor]
    outputs: dict[Usage, list[Tensor]]
    addend: Tensor | None = None


def _observe(
    replay: Replay, number: int, stage: Sequence[Usage], block: Block | None, is_dense: bool
) -> _Seen:
    """Only the dense model's outputs are recorded, without a bias that is not refitted."""
    seen, last = _Seen([], {usage: [] for usage in stage}), stage[-1]

    def found(addend: Tensor) -> None:
        seen.addend = addend.clone()
        raise Stop

    def forward(usage: Usage, module: Any, *arguments: Any, **keywords: Any) -> Tensor:
        x = input_of(arguments, keywords)
        if usage is stage[0]:
            seen.inputs.append(x.clone())
        if is_dense:
            y = replay.output(number, module, x)
            stays = usage.bias is None and module.bias is not None
            seen.outputs[usage].append(y - module.bias if stays else y.clone())
        elif usage.runs_once:  # nothing that is recorded depends on it
            y = x.new_zeros((*x.shape[:-1], len(usage.tie.matrix)))
        else:
            y = replay.compute(module, x)
        if usage is last and usage.runs_once:
            if len(stage) > 1 or not usage.is_added:
                raise Stop
            replay.watch.follow(y, found)
        return y

    forwards = {
        module: functools.partial(forward, usage, module)
        for usage in stage
        for module in usage.tie.modules.values()
    }
    replay.run(number, forwards, block)
    return seen


def _families(usages: Sequence[Usage]) -> Iterator[list[list[Usage]]]:
    """Stages whose inputs one pass records: the experts of a stack, or else a single one."""
    families: dict[object, list[list[Usage]]] = {}
    for stage in _stages(usages):
        tie = stage[0].tie
        families.setdefault(tie.stack if isinstance(tie, ExpertTie) else tie, []).append(stage)
    yield from families.values()


def _stages(usages: Sequence[Usage]) -> Iterator[list[Usage]]:
    """Layers with one input, such as a query's, key's and value's, are fitted together."""
    stage: list[Usage] = []
    for usage in usages:
        if stage and not (
            usage.shares_input_with is stage[-1]
            and usage.runs_once
            and stage[-1].runs_once
            and (usage.bias is None) == (stage[-1].bias is None)
        ):
            yield stage
            stage = []
        stage.append(usage)
    if stage:
        yield stage


def _in_order(
    usages: Sequence[Usage], blocks: Sequence[Block]
) -> Iterator[tuple[Block | None, list[Usage]]]:
    """Each block with its layers, and the runs of layers between blocks."""
    block_of = {usage: block for block in blocks for usage in block.usages}
    between: list[Usage] = []
    for usage in usages:
        if usage not in block_of:
            between.append(usage)
        elif usage is block_of[usage].usages[0]:
            yield None, between
            yield block_of[usage], block_of[usage].usages
            between = []
    yield None, between


@dataclasses.dataclass
class Layerwise:
    """Prunes without changing the model."""

    model: nn.Module
    calls: Sequence[Any]
    usages: Sequence[Usage]
    blocks: Sequence[Block]

    def fit(
        self,
        patterns: Mapping[Usage, Pattern],
        permutation: Permutation,
        store: Store,
        advance: Callable[[int], None],
    ) -> dict[Usage, Fit]:
        """The weights of finished blocks wait on the host."""
        done: dict[Usage, Fit] = {}
        dense, pruned = (Replay(self.model, self.calls, self.usages, own) for own in (None, done))
        saved = {usage: store.load_fit(usage) for usage in self.usages}
        for block, usages in _in_order(self.usages, self.blocks):
            for family in _families(usages):
                due = [stage for stage in family if not all(saved[usage] for usage in stage)]
                recorded = self._of_experts(pruned, due, block)
                for stage in family:
                    fits = [fit for usage in stage if (fit := saved.pop(usage))]
                    if len(fits) < len(stage):
                        moments = recorded.pop(stage[0], None)
                        moments = moments or self._moments(dense, pruned, stage, block)
                        fits = list(_fit_stage(stage, moments, patterns, permutation))
                        for usage, fit in zip(stage, fits, strict=True):
                            store.save_fit(usage, fit)
                    for usage, fit in zip(stage, fits, strict=True):
                        fit.weight = fit.weight.to(usage.tie.matrix.device)
                        done[usage] = fit
                    advance(len(stage))
            if block and not all(saved.values()):
                dense.finish(block)
                pruned.finish(block)
            for usage in usages:
                done[usage].weight = done[usage].weight.cpu()
        return done

    def _of_experts(
        self, pruned: Replay, stages: Sequence[Sequence[Usage]], block: Block | None
    ) -> dict[Usage, list[tuple[Tensor, Tensor]]]:
        """The targets are the dense experts' outputs for the same inputs."""
        moments = {own[0]: _Moments(own) for own in stages if isinstance(own[0].tie, ExpertTie)}

        def forward(usage: Usage, x: Tensor) -> Tensor:
            y = pruned.compute(usage.tie.first, x)
            moments[usage].add(x, [y])
            return y

        forwards = {usage.tie.first: functools.partial(forward, usage) for usage in moments}
        for number in range(len(self.calls)) if moments else ():
            pruned.run(number, forwards, block)
        return {usage: own.finish() for usage, own in moments.items()}

    def _moments(
        self, dense: Replay, pruned: Replay, stage: Sequence[Usage], block: Block | None
    ) -> list[tuple[Tensor, Tensor]]:
        # An expert gets other tokens once its router's input has changed.
        is_routed = "expert" in stage[0].name or isinstance(stage[0].tie, ExpertTie)
        moments = None if is_routed else self._against_dense(dense, pruned, stage, block)
        for replay in (pruned, dense):  # the pruned model may send an expert no token
            moments = moments or self._against_own(replay, stage, block)
        if not moments:
            raise Error(f"{stage[0].name} runs only in some repeats of a call; exclude it")
        return moments

    def _against_dense(
        self, dense: Replay, pruned: Replay, stage: Sequence[Usage], block: Block | None
    ) -> list[tuple[Tensor, Tensor]]:
        """Empty if the two models' tokens do not correspond."""
        moments = _Moments(stage)
        for number, call in enumerate(self.calls):
            wanted = _observe(dense, number, stage, block, is_dense=True)
            got = _observe(pruned, number, stage, block, is_dense=False)
            if [x.shape for x in wanted.inputs] != [x.shape for x in got.inputs]:
                return []
            for x, *targets in zip(got.inputs, *wanted.outputs.values(), strict=False):
                if wanted.addend is not None and got.addend is not None:
                    # A layer that writes to the residual stream also undoes its drift.
                    targets = [widened(targets[0]) + (widened(wanted.addend) - got.addend)]
                moments.add(token_rows(x, call), [token_rows(y, call) for y in targets])
        return moments.finish()

    def _against_own(
        self, replay: Replay, stage: Sequence[Usage], block: Block | None
    ) -> list[tuple[Tensor, Tensor]]:
        """The targets are the dense layers' outputs for the same inputs."""
        moments = _Moments(stage)
        for number, call in enumerate(self.calls):
            for x in _observe(replay, number, stage, block, is_dense=False).inputs:
                rows = token_rows(x, call)
                targets = [nn.functional.linear(rows, each.tie.matrix, each.bias) for each in stage]
                moments.add(rows, targets)
        return moments.finish()


def _fit_stage(
    stage: Sequence[Usage],
    moments: list[tuple[Tensor, Tensor]],
    patterns: Mapping[Usage, Pattern],
    permutation: Permutation,
) -> Iterator[Fit]:
    if not all(each.isfinite().all() for _, each in moments):
        raise Error(f"the activations of {stage[0].name} are not finite; use bfloat16 or float32")
    (mean, second), *targets = moments
    hessian, previous = None, None
    for usage, (target_mean, cross) in zip(stage, targets, strict=True):
        weight = usage.tie.matrix
        rows, cols = permutation.orders(usage)
        with torch.autocast(weight.device.type, enabled=False):
            if hessian is None or previous is None or not torch.equal(cols, previous):
                hessian, previous = Hessian(second[cols[:, None], cols], usage.variance[cols]), cols
            places = rows[:, None], cols
            start, importance = widened(weight[places]), usage.importance[rows]
            values, grid = solve(hessian, start, cross[places], importance, patterns[usage])
            result = weight.new_empty(weight.shape).index_put_(places, values.to(weight.dtype))
            bias = target_mean - widened(result) @ mean
        if not result.isfinite().all():
            raise Error(f"the refitted weights of {usage.name} overflow; use bfloat16 or float32")
        yield Fit(result, None if usage.bias is None else bias.to(usage.bias.dtype), grid.cpu())
