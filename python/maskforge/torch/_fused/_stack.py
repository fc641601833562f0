"""What takes the place of the `forward` that runs a decoder's blocks."""

import itertools
from typing import Any

import torch
from torch import nn

from ._architectures import has_hooks, is_stock
from ._block import FusedBlock, Relay, relay

_MODELS = ("LlamaModel", "MistralModel", "Qwen2Model", "Qwen3Model")


class FusedStack:
    """While it runs, a block may begin the next one's norm, since nothing comes between them."""

    def __init__(self, model: Any) -> None:
        self.model = model

    def __reduce__(self) -> tuple[Any, ...]:
        return FusedStack, (self.model,)

    @property
    def __wrapped__(self) -> Any:
        return type(self.model).forward.__get__(self.model)

    @staticmethod
    def suits(module: nn.Module) -> bool:
        kinds = (
            kind for kind in type(module).__mro__ if kind.__module__.startswith("transformers.")
        )
        return "forward" not in vars(module) and any(kind.__name__ in _MODELS for kind in kinds)

    def successors(self) -> dict[FusedBlock, FusedBlock]:
        if not is_stock(type(self.model).forward):
            return {}
        blocks = [*self.model.layers][: self.model.config.num_hidden_layers]
        forwards = [None if has_hooks(each) else vars(each).get("forward") for each in blocks]
        return {
            first: second
            for first, second in itertools.pairwise(forwards)
            if isinstance(first, FusedBlock) and isinstance(second, FusedBlock)
        }

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if torch.compiler.is_compiling():
            return type(self.model).forward(self.model, *arguments, **options)
        former = relay.set(Relay(self.successors()))
        try:
            return self.__wrapped__(*arguments, **options)
        finally:
            relay.reset(former)


def fused_stacks(model: nn.Module) -> list[FusedStack]:
    forwards = (vars(module).get("forward") for module in model.modules())
    return [each for each in forwards if isinstance(each, FusedStack)]
