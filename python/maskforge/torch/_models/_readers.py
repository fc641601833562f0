"""Code that reads a layer's `weight` as a matrix, as Mamba's does, where a sparse one has blocks.

It is found in the bytecode of the modules above the layer, since source is not always at hand.
"""

import contextlib
import dataclasses
import dis
import functools
import inspect
import re
import sys
import threading
from collections.abc import Iterator
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn

from .._saved import is_conv1d
from .._tracking._module import HeldModule

_LIBRARIES = re.compile(r"(torch|maskforge|peft|builtins|transformers(?!\.models\.))(\.|$)")
_SETUP = re.compile(r"(^|_)(init\w*|reset|tie|resize|prune|load|set|from)(_|$)|_embeddings$")
# Attributes that blocks have in common with their matrix.
_HARMLESS = re.compile(r"dtype|device|is_\w+|requires_grad_?|new_\w+|element_size")
CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")


@dataclasses.dataclass
class _Reads:
    """What one class's methods do."""

    viewed: set[str] = dataclasses.field(default_factory=set)  # `self.NAME.weight`, in `forward`
    paths: set[str] = dataclasses.field(default_factory=set)  # any other `self.PATH.weight`
    endings: set[str] = dataclasses.field(default_factory=set)  # `other.PATH.weight`
    nearby: set[str] = dataclasses.field(default_factory=set)  # attributes beside `other.weight`
    names: set[str] = dataclasses.field(default_factory=set)  # all attributes
    sampled: set[str] = dataclasses.field(default_factory=set)  # `next(self.PATH.parameters())`


def _bodies(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _bodies(constant)


def _names(function: Any) -> set[str]:
    return {name for body in _bodies(function.__code__) for name in body.co_names}


def _is_call(step: dis.Instruction) -> bool:
    has_flag = sys.version_info >= (3, 12) and (step.arg or 0) % 2 == 1
    return step.opname == "LOAD_METHOD" or has_flag


def _weight_reads(
    function: Any, attribute: str = "weight", by_calls: bool = True
) -> Iterator[tuple[bool, str, bool]]:
    """For each: whether it starts at `self`, the attributes before it, and whether it may write."""
    for body in _bodies(function.__code__):
        if attribute not in body.co_names:
            continue
        steps = [
            x for x in dis.get_instructions(body) if x.opname not in ("EXTENDED_ARG", "PUSH_NULL")
        ]
        for at, step in enumerate(steps):
            if step.opname not in _ATTRIBUTES or step.argval != attribute:
                continue
            if not by_calls and _is_call(step):
                continue
            start = at - 1
            while steps[start].opname in _ATTRIBUTES:
                start -= 1
            then = steps[at + 1].argval if steps[at + 1].opname in _ATTRIBUTES else ""
            if _HARMLESS.fullmatch(then) or steps[start - 1].argval == "isinstance":
                continue
            root = steps[start].argval  # from Python 3.13, one instruction may load two locals
            root = root[-1] if isinstance(root, tuple) and root else root
            path = ".".join(each.argval for each in steps[start + 1 : at])
            yield root == "self", path, then == "data" or then.endswith("_")


def _functions(kind: type) -> Iterator[tuple[str, Any]]:
    for base in kind.__mro__:
        for name, member in () if _LIBRARIES.match(base.__module__) else vars(base).items():
            inner: Any = member.fget if isinstance(member, property) else member
            if inspect.isfunction(inner := getattr(inner, "__func__", inner)):
                function = inspect.unwrap(inner)
                yield name, function if inspect.isfunction(function) else inner


@functools.cache
def _methods(kind: type) -> list[tuple[Any, bool]]:
    """Those that may run once it is set up, each with whether `forward` leads to it."""
    functions = [*_functions(kind)]
    reached, known = {"forward"}, 0
    while len(reached) > known:
        known = len(reached)
        reached.update(*[_names(each) for name, each in functions if name in reached])
    kept = (each for each in functions if each[0] in reached or not _SETUP.search(each[0]))
    return [(function, name in reached) for name, function in kept]


@functools.cache
def _reads_of_class(kind: type) -> _Reads:
    reads = _Reads()
    for function, in_forward in _methods(kind):
        names = _names(function)
        reads.names |= names
        if "next" in names:
            reads.sampled |= {
                path for is_own, path, _ in _weight_reads(function, "parameters") if is_own
            }
        helpers = [
            each for key in names if inspect.isfunction(each := function.__globals__.get(key))
        ]
        for each in (function, *helpers):
            for is_own, path, writes in _weight_reads(each):
                if not is_own and path:
                    reads.endings.add(f".{path}")
                elif not is_own and in_forward:
                    reads.nearby |= names
                elif is_own:
                    can_view = in_forward and "." not in path and not writes
                    (reads.viewed if can_view else reads.paths).add(path)
    return reads


def _reads_of(module: nn.Module) -> _Reads:
    kind: type = type(module)
    return _reads_of_class(kind)


def _ancestors(model: nn.Module, name: str) -> Iterator[tuple[nn.Module, list[str]]]:
    """From the nearest, each with the way down from it."""
    steps = name.split(".") if name else []
    for depth in reversed(range(len(steps))):
        yield model.get_submodule(".".join(steps[:depth])), steps[depth:]


def reader_of(model: nn.Module, name: str) -> str | None:
    """The class of a module that reads the layer's weight where no matrix can be given to it."""
    is_near = True
    for module, steps in _ancestors(model, name.removesuffix(".base_layer")):
        reads, path = _reads_of(module), ".".join(steps)
        if (
            path in reads.paths
            or f".{path}".endswith(tuple(reads.endings))
            or (is_near and steps[0] in reads.nearby)
        ):
            return type(module).__name__
        is_near &= isinstance(module, CONTAINERS)
    return None


def is_reached(model: nn.Module, name: str, *, is_traced: bool, by_calls: bool) -> bool:
    """Whether code above a module may get at it, apart from its parent's traced `forward`."""
    for module, steps in _ancestors(model, name):
        kind: type = type(module)
        for function, in_forward in _methods(kind):
            is_parent = len(steps) == 1
            if is_parent and in_forward and is_traced:
                continue
            reads = _weight_reads(function, steps[-1], by_calls)
            if any(is_parent or path or not is_own for is_own, path, _ in reads):
                return True
    return False


def user_of(model: nn.Module, name: str, attribute: str) -> str | None:
    """The class of a module above the named one that mentions the attribute."""
    users = (each for each, _ in _ancestors(model, name) if attribute in _reads_of(each).names)
    return next((type(each).__name__ for each in users), None)


def sampled_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Those whose first parameter is taken for its type or device, each after the taker's class."""
    for module in model.modules():
        for path in _reads_of(module).sampled:
            with contextlib.suppress(AttributeError):
                yield type(module).__name__, module.get_submodule(path)


def _base(layer: Any) -> Any:
    """Below any adapter."""
    return _base(layer.base_layer) if "base_layer" in layer._modules else layer


class _MatrixView:
    """A layer whose `weight` is its dense matrix, through which gradients flow."""

    def __init__(self, layer: nn.Module) -> None:
        self._layer = layer

    @property
    def weight(self) -> Tensor:
        layer = _base(self._layer)
        matrix: Tensor = layer.to_dense()
        return matrix.T if is_conv1d(layer._dense_class) else matrix

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self._layer(*arguments, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)


_lock = threading.Lock()


def _locked() -> Any:
    return contextlib.nullcontext() if torch.compiler.is_compiling() else _lock


class _Views:
    """Hooks that hide some of a module's layers behind views for as long as it runs."""

    def __init__(self, module: nn.Module, names: list[str]) -> None:
        self._names, self._calls = names, 0
        self.handles = (
            module.register_forward_pre_hook(self.enter, prepend=True),
            module.register_forward_hook(self.leave, always_call=True),
        )

    def enter(self, module: Any, _: Any) -> None:
        with _locked():
            self._calls += 1
            for name in self._names:
                module.__dict__[name] = _MatrixView(module._modules[name])

    def leave(self, module: Any, *_: Any) -> None:
        with _locked():
            self._calls = max(self._calls - 1, 0)
            for name in () if self._calls else self._names:
                module.__dict__.pop(name, None)


def update_views(model: nn.Module) -> None:
    """Has each `forward` that reads the weight of a swapped layer of its own get the matrix."""
    for module in model.modules():
        if views := vars(module).pop("_maskforge_views", None):
            for handle in views.handles:
                handle.remove()
        names = [
            name
            for name, layer in module.named_children()
            if isinstance(_base(layer), HeldModule)
            and hasattr(_base(layer), "_dense_class")
            and name in _reads_of(module).viewed
        ]
        if names:
            vars(module)["_maskforge_views"] = _Views(module, names)
