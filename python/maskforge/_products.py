"""The three products of a layer whose values are an operand, for JAX and TensorFlow.

They are the partial derivatives of the trilinear form sum(y * (x @ W.T)), and each gives one of
its arguments from the other two. So the derivatives of any product are products again.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ._errors import InputError
from ._frameworks import LONG_NAMES, SHORT_NAMES
from ._mask import Mask, checked_mask


class Product(NamedTuple):
    name: str  # of the pass
    takes: tuple[str, str]
    gives: str
    operands: str  # the runtime's names for those three

    def shape(self, mask: Mask, first: Sequence[Any]) -> tuple[Any, ...]:
        """Of the result, from that of the first operand."""
        if self.gives == "values":
            return (mask.blocks, *mask.block)
        return (*first[:-1], mask.shape[self.gives == "x"])

    def transposed(
        self, index: int, operands: Sequence[Any], cotangent: Any
    ) -> tuple["Product", list[Any]]:
        """The product that gives an operand's cotangent, with its own operands."""
        known = {**dict(zip(self.takes, operands, strict=False)), self.gives: cotangent}
        other = _GIVING[self.takes[index]]
        return other, [known[name] for name in other.takes]


FORWARD = Product("forward", ("x", "values"), "y", "x values y")
_GIVING = {
    "y": FORWARD,
    "x": Product("input_gradient", ("y", "values"), "x", "dy values dx"),
    "values": Product("weight_gradient", ("x", "y"), "values", "x dy dw"),
}


def check_type(name: str) -> None:
    if name not in SHORT_NAMES:
        raise InputError(f"the operands are {name}; use one of {', '.join(LONG_NAMES.values())}")


def check_shapes(mask: Mask, x: Any, values: Any, bias: Any) -> None:
    """A size of None is not known yet."""
    rows, cols = checked_mask(mask).shape
    if len(x.shape) == 0 or x.shape[-1] not in (cols, None):
        raise InputError(f"x is {tuple(x.shape)}, but the mask {mask.shape} takes {cols} columns")
    if tuple(values.shape) != (wanted := (mask.blocks, *mask.block)):
        raise InputError(
            f"the values are {tuple(values.shape)}, but the mask takes {wanted}; "
            f"maskforge.matrix(dense, mask=mask).values gives those of a dense {mask.shape}"
        )
    if bias is not None and tuple(bias.shape) != (rows,):
        raise InputError(f"the bias is {tuple(bias.shape)}, but the mask has {rows} rows")
