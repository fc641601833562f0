"""`nn.LSTM`, `nn.GRU` and `nn.RNN` with a layer for each matrix: `ih_l0` for `weight_ih_l0`."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from ..._errors import InputError
from ._base import Composite, Source

State = tuple[Tensor, ...]  # h, and of an LSTM c


class Recurrent(Composite, nn.RNNBase):
    """The inputs of all steps take one product, and the hidden state one for each step."""

    # Those of RNNBase keep a list of the weights for cuDNN.
    _apply = nn.Module._apply
    __getstate__ = nn.Module.__getstate__
    __setstate__ = nn.Module.__setstate__

    @classmethod
    def sources_of(cls, module: Any) -> dict[str, Source]:
        names = (name for name in module._flat_weights_names if name.startswith("weight_"))
        return {name.removeprefix("weight_"): Source(name) for name in names}

    def close(self) -> None:
        super().close()
        self._init_flat_weights()

    def flatten_parameters(self) -> None:
        """There is nothing to flatten."""

    @torch.no_grad()
    def reset_parameters(self) -> None:
        for each in self.parameters(recurse=False):
            each.uniform_(-(self.hidden_size**-0.5), self.hidden_size**-0.5)
        for name in self._sources:
            getattr(self, name).reset_parameters()

    def forward(self, input: Tensor | PackedSequence, hx: Any = None) -> tuple[Any, Any]:
        states = None if hx is None else (hx,) if isinstance(hx, Tensor) else tuple(hx)
        output: Tensor | PackedSequence
        if isinstance(input, PackedSequence):
            if states and input.sorted_indices is not None:
                states = tuple(each[:, input.sorted_indices] for each in states)
            rows, last = self._layers(input.data, input.batch_sizes.tolist(), states)
            if input.unsorted_indices is not None:
                last = tuple(each[:, input.unsorted_indices] for each in last)
            output = PackedSequence(rows, *input[1:])
        elif input.dim() == 2:
            states = states and tuple(each[:, None] for each in states)
            output, last = self._layers(input, [1] * len(input), states)
            last = tuple(each[:, 0] for each in last)
        elif input.dim() == 3:
            x = input.transpose(0, 1) if self.batch_first else input
            rows, last = self._layers(x.flatten(0, 1), [x.shape[1]] * len(x), states)
            rows = rows.unflatten(0, x.shape[:2])
            output = rows.transpose(0, 1) if self.batch_first else rows
        else:
            raise InputError(f"the input has {input.dim()} dimensions, but needs 2 or 3")
        return output, last if len(last) > 1 else last[0]

    def _opened(self) -> None:
        self._flat_weights = [None] * len(self._flat_weights_names)
        self._flat_weight_refs = [None] * len(self._flat_weights_names)

    def _step(self, name: str, x: Tensor, h: Tensor, state: State) -> State:
        """From the products of the input and of the hidden state."""
        raise NotImplementedError

    def _layers(self, x: Tensor, batches: list[int], first: State | None) -> tuple[Tensor, State]:
        """Takes and gives rows as a PackedSequence has them."""
        if not batches:
            raise InputError("the sequence has no steps")
        suffixes = ("", "_reverse")[: 1 + self.bidirectional]
        widths = [self.proj_size or self.hidden_size] + [self.hidden_size] * (self.mode == "LSTM")
        shapes = [(self.num_layers * len(suffixes), batches[0], width) for width in widths]
        first = first or tuple(x.new_zeros(shape) for shape in shapes)
        if (given := [tuple(each.shape) for each in first]) != shapes:
            raise InputError(f"the initial state has the shapes {given}, but needs {shapes}")
        lasts: list[State] = []
        for layer in range(self.num_layers):
            x = nn.functional.dropout(x, self.dropout, self.training and layer > 0)
            outputs = []
            for suffix in suffixes:
                state = tuple(each[len(lasts)] for each in first)
                output, last = self._sweep(f"l{layer}{suffix}", x, batches, state)
                outputs.append(output)
                lasts.append(last)
            x = torch.cat(outputs, -1)
        return x, tuple(torch.stack(each) for each in zip(*lasts, strict=True))

    def _sweep(
        self, name: str, x: Tensor, batches: list[int], state: State
    ) -> tuple[Tensor, State]:
        order = -1 if name.endswith("reverse") else 1
        outputs = []
        for step in self._product(f"ih_{name}", x).split(batches)[::order]:
            active = tuple(each[: len(step)] for each in state)
            new = self._step(name, step, self._product(f"hh_{name}", active[0]), active)
            outputs.append(new[0])
            if len(step) < batches[0]:  # the other sequences have ended, or not begun
                new = tuple(torch.cat([a, b[len(a) :]]) for a, b in zip(new, state, strict=True))
            state = new
        return torch.cat(outputs[::order]), state

    def _product(self, name: str, x: Tensor) -> Tensor:
        y: Tensor = getattr(self, name)(x)
        return y + getattr(self, f"bias_{name}").to(y.dtype) if self.bias else y


class LSTM(Recurrent, nn.LSTM):
    def _step(self, name: str, x: Tensor, h: Tensor, state: State) -> State:
        i, f, g, o = (x + h).chunk(4, -1)
        cell = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
        hidden = o.sigmoid() * cell.tanh()
        return getattr(self, f"hr_{name}")(hidden) if self.proj_size else hidden, cell


class GRU(Recurrent, nn.GRU):
    def _step(self, name: str, x: Tensor, h: Tensor, state: State) -> State:
        (xr, xz, xn), (hr, hz, hn) = x.chunk(3, -1), h.chunk(3, -1)
        new = (xn + (xr + hr).sigmoid() * hn).tanh()
        return (new + (xz + hz).sigmoid() * (state[0] - new),)


class RNN(Recurrent, nn.RNN):
    def _step(self, name: str, x: Tensor, h: Tensor, state: State) -> State:
        return ((x + h).tanh() if self.nonlinearity == "tanh" else (x + h).relu(),)
