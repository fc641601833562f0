"""Values that mean "no entry" or "masked out" to their author, and would be read as the opposite.

The rules are those of the file readers, in io/formats/value_check.h.
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from ._errors import InputError

_NO_WEIGHT = -9984  # -10000 in bf16
_MILDEST_FILL = -10  # leaves a score a share of 0.005%


class Part(NamedTuple):
    """Some of a matrix's values."""

    rows: NDArray[np.int64]  # these two broadcast to the values' shape
    cols: NDArray[np.int64]
    values: NDArray[Any]


def refuse_entry(row: int, col: int, value: complex) -> NoReturn:
    remedy = (
        "as in an additive attention mask; pass `mask > -inf`"
        if value == -math.inf
        else "which is not finite; write 0 for no entry, and 1 for a bare one"
    )
    shown = "NaN" if value != value else value
    raise InputError(f"the entry ({row}, {col}), counted from 0, is {shown}, {remedy}")


def _refuse_additive(evidence: str, kept: str) -> NoReturn:
    raise InputError(
        f"{evidence}, as in an additive attention mask; pass `{kept}`, or if these are weights, "
        "`matrix(w, mask=Mask(w != 0))`"
    )


def _check_finite(part: Part) -> None:
    finite = np.isfinite(part.values)
    if not finite.all():
        index = int(finite.argmin())
        refuse_entry(*(each.flat[index] for each in np.broadcast_arrays(*part)))


def check_values(parts: Iterable[Part], shape: tuple[int, int]) -> bool:
    """Refuses NaN, the infinities and an additive attention mask.

    Returns:
        Whether these are weights: some real value is neither 0 nor 1.
    """
    weighted, largest = False, 0.0
    negatives, least, least_count, greatest = 0, 0.0, 0, -math.inf  # of the negative values
    for part in parts:
        values = part.values
        if values.dtype.kind in "fc":
            _check_finite(part)
        if values.dtype.kind in "bc":
            continue
        weighted = weighted or bool(np.any((values != 0) & (values != 1)))
        low, largest = float(values.min()), max(largest, float(values.max()))
        if low <= min(least, _NO_WEIGHT):
            earlier = least_count if low == least else 0
            least_count = earlier + int(np.count_nonzero(values == low))
        least = min(least, low)
        if largest == 0 and low < 0:
            below = values[values < 0]
            negatives, greatest = negatives + below.size, max(greatest, float(below.max()))

    elements = math.prod(shape)
    limit = _MILDEST_FILL if negatives > 1 and least == greatest else _NO_WEIGHT
    if largest == 0 and 0 < negatives < elements and greatest <= limit:
        or_less = "" if least == greatest else " or less"
        _refuse_additive(f"every non-zero is {greatest:g}{or_less}", "mask == 0")
    if largest < -_NO_WEIGHT and least_count > 1 and 4 * least_count >= elements:
        evidence = f"{least_count} of the {elements} values are {least:g}"
        _refuse_additive(evidence, f"mask > {_NO_WEIGHT}")
    return weighted
