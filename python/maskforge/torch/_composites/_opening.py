"""Finding the modules of a model that can be opened."""

from typing import Any

from torch import nn

from ._attention import MultiheadAttention
from ._base import Composite
from ._experts import Experts, Llama4Experts, are_experts
from ._recurrent import GRU, LSTM, RNN

_KINDS: dict[type[nn.Module], type[Composite]] = {
    nn.MultiheadAttention: MultiheadAttention,
    nn.LSTM: LSTM,
    nn.GRU: GRU,
    nn.RNN: RNN,
}


class Opening:
    """A closed module, unchanged so far, with the layers that it would have if it were open."""

    def __init__(self, module: nn.Module, kind: type[Composite]) -> None:
        self.module, self.kind = module, kind
        self.sources = kind.sources_of(module)
        self.weights = {name: getattr(module, each.weight) for name, each in self.sources.items()}
        self.parts = {name: kind.part_of(module, each) for name, each in self.sources.items()}

    @staticmethod
    def of(module: Any) -> "Opening | None":
        """None also for a subclass, whose code is unknown, and if a weight is computed."""
        if isinstance(module, Composite) or "forward" in vars(module):
            return None
        kind = Experts if are_experts(module) else _KINDS.get(type(module))
        if type(module).__name__ == "Llama4TextExperts":
            kind = Llama4Experts
        if kind is None:
            return None
        for name, source in kind.sources_of(module).items():
            weight = module._parameters.get(source.weight)
            if type(weight) is not nn.Parameter or hasattr(module, name):
                return None
        return Opening(module, kind)

    def open(self) -> None:
        if not isinstance(self.module, Composite):
            self.kind.open(self.module, self.parts)
        self.parts = {}  # so that each is freed when it is swapped
