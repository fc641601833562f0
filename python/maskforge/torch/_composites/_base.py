"""Opening a module, so that each of its matrices is a layer that can be swapped, and closing it.

The module changes its class in place, as under `torch.nn.utils.parametrize`, so it keeps its hooks
and attributes, and may be the whole model.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn


class Source(NamedTuple):
    """The parameters in which the closed module has a part."""

    weight: str
    third: int | None = None  # of a weight that stacks three parts
    bias: str | None = None


def linear_of(weight: nn.Parameter) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = weight
    return layer


def _has(state: dict[str, Any], name: str) -> bool:
    """Open experts keep an empty tensor under such a name."""
    return name in state and state[name].numel() > 0


def rename(state: dict[str, Any], prefix: str, sources: Mapping[str, Source]) -> None:
    """Gives a closed module's entries the names of an open one's."""
    for name, source in sources.items():
        if _has(state, prefix + source.weight):
            weight = state[prefix + source.weight]
            own = weight if source.third is None else weight.chunk(3)[source.third]
            state[f"{prefix}{name}.weight"] = own
        if source.bias and prefix + source.bias in state:
            state[f"{prefix}{name}.bias"] = state.pop(prefix + source.bias)
    for source in sources.values():
        state.pop(prefix + source.weight, None)


class Composite(nn.Module):
    """An open module."""

    _dense_class: Any
    _sources: dict[str, Source]
    _parameter_order: list[str]

    @classmethod
    def sources_of(cls, module: Any) -> dict[str, Source]:
        """By the names of the parts. The module is closed."""
        raise NotImplementedError

    @classmethod
    def part_of(cls, module: Any, source: Source) -> nn.Module:
        """A dense layer on the closed module's memory."""
        weight = getattr(module, source.weight)
        if source.third is not None:
            weight = nn.Parameter(weight.detach().chunk(3)[source.third], weight.requires_grad)
        return linear_of(weight)

    @classmethod
    def open(cls, module: Any, parts: Mapping[str, Any]) -> None:
        sources, order = cls.sources_of(module), [*module._parameters]
        for name, source in sources.items():
            for key in filter(None, (source.weight, source.bias)):
                module._parameters.pop(key, None)
            if source.third is not None:
                parts[name].weight.data = parts[name].weight.data.clone()
            module._modules[name] = parts[name].train(module.training)
        vars(module).update(_dense_class=type(module), _sources=sources, _parameter_order=order)
        module.__class__ = cls
        module._opened()

    def close(self) -> None:
        """All its parts must be dense."""
        stacks: dict[str, list[nn.Parameter]] = {}
        for own, source in self._sources.items():
            part: Any = self._modules.pop(own)
            stacks.setdefault(source.weight, []).append(part.weight)
            if source.bias:
                self._parameters[source.bias] = part.bias
        for key, (weight, *others) in stacks.items():
            self._buffers.pop(key, None)
            if others:
                weight = nn.Parameter(torch.cat([weight, *others]).detach(), weight.requires_grad)
            self._parameters[key] = weight
        own_state = vars(self)
        for key in own_state.pop("_parameter_order"):
            self._parameters[key] = self._parameters.pop(key)
        del own_state["_sources"]
        self.__class__ = own_state.pop("_dense_class")

    def _opened(self) -> None:
        """Drops what refers to the former parameters."""

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        """It closes again for a closed module's entries, unless they are zero outside its masks."""
        from .._models._convert import swap_back, swapped_layers
        from .._models._restore import fits

        if any(_has(state, prefix + source.weight) for source in self._sources.values()):
            rename(own := dict(state), prefix, self._sources)
            layers = swapped_layers(self)
            saved = {k: x for k, x in layers.items() if f"{prefix}{k}.weight" in own}
            if not all(fits(layer, own, prefix + name) for name, layer in saved.items()):
                swap_back(self, layers)
                self._load_from_state_dict(state, prefix, *others)
                return
            rename(state, prefix, self._sources)
        for source in self._sources.values():
            if source.weight in self._buffers:
                state[prefix + source.weight] = self._buffers[source.weight]
        super()._load_from_state_dict(state, prefix, *others)
