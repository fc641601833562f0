"""How an operation of PyTorch finds the object that holds its kernels."""

import itertools
import weakref
from typing import TypeVar

import torch
from torch import Tensor

from .._errors import Error

_Kind = TypeVar("_Kind", bound="Tokened")

_numbers = itertools.count()
_by_number: "weakref.WeakValueDictionary[int, Tokened]" = weakref.WeakValueDictionary()
_by_address: "weakref.WeakValueDictionary[int, Tokened]" = weakref.WeakValueDictionary()


class Tokened:
    def __init__(self) -> None:
        self._number = next(_numbers)
        self._tokens: dict[torch.device, Tensor] = {}
        _by_number[self._number] = self

    def token(self, device: torch.device) -> Tensor:
        """Stands for this object in an operation's arguments.

        A number would be a constant of a compiled graph, which could then serve only one of many
        equal blocks; and a tensor on the CPU would rule out CUDA graphs.
        """
        device = device if device.type == "cuda" else torch.device("cpu")
        if device not in self._tokens:
            with torch.inference_mode(False):
                self._tokens[device] = torch.tensor([self._number], device=device)
            _by_address[self._tokens[device].data_ptr()] = self
        return self._tokens[device]

    @classmethod
    def of(cls: type[_Kind], token: Tensor) -> _Kind:
        """Only a copy of a token has to be read, which waits for its device."""
        found = _by_address.get(token.data_ptr()) or _by_number.get(int(token.item()))
        if not isinstance(found, cls):
            raise Error("the layer that this graph was traced from no longer exists")
        return found

    @classmethod
    def all(cls: type[_Kind]) -> list[_Kind]:
        return [each for each in list(_by_number.values()) if isinstance(each, cls)]
