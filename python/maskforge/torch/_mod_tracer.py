"""Traces a `score_mod` or a `mask_mod` into the language of docs/attention-mods.md.

The function gets symbols, which write a statement for each operation, and have the type that
PyTorch would give.
"""

import contextlib
import functools
import inspect
import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from .._errors import InputError

_EXACT = 2**53  # numbers travel as doubles
_REAL_RESULTS = {"real", "div", "exp", "log", "log2", "tanh", "sqrt"}
_BOOLEAN_RESULTS = {"eq", "ne", "lt", "le", "gt", "ge"}
_OVERFLOWING = {"add", "sub", "mul", "neg", "not", "shl", "i32"}
_NARROW = {torch.uint8: (0, 255), torch.int8: (128, 255), torch.int16: (32768, 65535)}
_READS = {"item", "tolist", "numpy", "__bool__", "__int__", "__float__", "__index__"}
_SEVERAL = "it uses a tensor of several elements; index each of its dimensions"
_promoted = functools.cache(torch.promote_types)


class TracedMod(NamedTuple):
    """What `trace_mod` makes."""

    name: str
    text: str  # statements that leave `result`, with {0}, {1} and so on for the operands
    operands: tuple[Any, ...]  # tensors and numbers
    uses_query: bool = True
    uses_head: bool = False


class _Trace:
    def __init__(self) -> None:
        self.statements: list[str] = []
        self.operands: list[Any] = []
        self.used: set[str] = set()
        self.of_score = {"score"}  # the names that depend on it

    def operand(self, value: Any) -> str:
        """Equal numbers stay apart, or their being equal would decide the kernel."""
        if isinstance(value, Tensor):
            for i, known in enumerate(self.operands):
                if known is value:
                    return f"{{{i}}}"
        self.operands.append(value)
        return f"{{{len(self.operands) - 1}}}"

    def word(self, value: Any) -> str:
        if isinstance(value, _Symbol):
            self.used.add(value.name)
            return value.name
        if isinstance(value, Tensor) and value.numel() == 1:
            return self.operand(value.reshape(()) if value.dim() else value)
        if isinstance(value, bool):
            return "true" if value else "false"
        if isinstance(value, numbers.Integral):
            return self.operand(int(value)) if abs(int(value)) < _EXACT else str(value)
        if isinstance(value, numbers.Real):
            return self.operand(float(value)) if math.isfinite(value) else str(value)
        if isinstance(value, (Tensor, _Part)):
            raise InputError(_SEVERAL)
        raise InputError(f"it uses a {type(value).__name__} as a number")

    def _write(self, function: str, *words: str) -> str:
        name = f"v{len(self.statements)}"
        self.statements.append(f"{name}={function}({','.join(words)});")
        return name

    def call(self, function: str, *operands: Any, dtype: torch.dtype | None = None) -> Any:
        """The kernels have wider integers than some of PyTorch's, which must wrap around."""
        name = self._write(function, *map(self.word, operands))
        dtype = dtype or _result_type(function, operands)
        if function in _OVERFLOWING and dtype in _NARROW:
            half, bits = map(str, _NARROW[dtype])
            name = self._write("sub", self._write("and", f"add({name},{half})", bits), half)
        elif function in _OVERFLOWING and dtype is torch.int32:
            name = self._write("i32", name)
        if any(isinstance(each, _Symbol) and each.name in self.of_score for each in operands):
            self.of_score.add(name)
        return _Symbol(self, name, dtype)

    def literal(self, value: Any) -> Any:
        """A number that is compiled in."""
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            return value
        if isinstance(value, numbers.Integral):
            return _Literal(self, str(int(value)), torch.int64)
        return _Literal(self, str(float(value)), torch.float32)


def _result_type(function: str, operands: tuple[Any, ...]) -> torch.dtype:
    """A Python number changes a type only if it is of a higher kind."""
    if function in _BOOLEAN_RESULTS:
        return torch.bool
    if function in _REAL_RESULTS:
        return torch.float32
    dtype, has_integer = torch.bool, False
    for each in operands[function == "where" :]:
        if isinstance(each, numbers.Integral):
            has_integer |= not isinstance(each, bool)
        elif isinstance(each, _Literal) and each.dtype is torch.int64:
            has_integer = True
        else:
            is_typed = isinstance(each, (Tensor, _Symbol))
            dtype = _promoted(dtype, each.dtype if is_typed else torch.float32)
    return torch.int64 if has_integer and dtype is torch.bool else dtype


def _refuse(operation: str) -> NoReturn:
    raise InputError(f"it uses {operation}, which maskforge cannot compile into a kernel")


def _index(t: _Trace, tensor: Tensor, given: Any, earlier: tuple[Any, ...] | None = None) -> Any:
    indices = [*(earlier or [None] * tensor.dim())]
    free = [i for i, each in enumerate(indices) if each is None]
    given = given if isinstance(given, tuple) else (given,)
    if len(given) > len(free):
        raise InputError(f"it gives a tensor {tuple(tensor.shape)} too many indices")
    for i, each in zip(free, given, strict=False):
        if isinstance(each, (_Symbol, Tensor, numbers.Integral)):
            indices[i] = each
        elif each != slice(None):
            _refuse(f"the index {each!r} beside a traced one")
    if any(each is None for each in indices):
        return _Part(t, tensor, tuple(indices))
    return t.call(t.operand(tensor), *indices, dtype=tensor.dtype)


def _to(t: _Trace, x: Any, *given: Any, dtype: Any = None, **placement: Any) -> Any:
    for each in (*given, placement.get("other")):
        if isinstance(each, (Tensor, _Symbol, torch.dtype)):
            dtype = getattr(each, "dtype", each)
    if dtype is None:
        return x
    if dtype is torch.int32 or dtype in _NARROW:
        return t.call("i32", x, dtype=dtype)
    name = {torch.bool: "bool", torch.int64: "i64"}.get(dtype)
    if name is None and not dtype.is_floating_point:
        _refuse(f"a conversion to {dtype}")
    return t.call(name or "real", x, dtype=dtype)


def _conversion(dtype: torch.dtype) -> Callable[..., Any]:
    return lambda t, x: _to(t, x, dtype)


def _type(t: _Trace, x: Any, dtype: Any) -> Any:
    return _to(t, x, dtype) if isinstance(dtype, torch.dtype) else _refuse(f"the type {dtype}")


def _filled(t: _Trace, like: "_Symbol", value: Any, dtype: Any = None, device: Any = None) -> Any:
    return _to(t, t.literal(value) if value in (0, 1) else value, dtype or like.dtype)


def _divisor(t: _Trace, b: Any) -> Any:
    """With any other, a quotient may round up to a whole number that PyTorch stays below."""
    if isinstance(b, numbers.Real):
        is_exact = float(b).is_integer() or abs(math.frexp(b)[0]) == 0.5
    else:
        is_exact = not isinstance(b, (Tensor, _Symbol)) or not b.dtype.is_floating_point
    if not is_exact:
        raise InputError(
            "it uses // or % with a divisor that is no integer or power of two; write "
            "(a / b).floor()"
        )
    return t.literal(b)


def _divide(t: _Trace, a: Any, b: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return t.call("div", a, b)
    if rounding_mode == "floor":
        return t.call("floordiv", a, _divisor(t, b))
    b = t.literal(b)
    size = t.call("floordiv", t.call("abs", a), t.call("abs", b))
    signs_differ = t.call("lt", a, t.literal(0)) ^ t.call("lt", b, t.literal(0))
    return t.call("where", signs_differ, -size, size)


def _exponential(t: _Trace, base: float, exponent: Any) -> Any:
    """Whole powers are exact, since they may serve as integers."""
    power = t.call("exp", exponent * t.literal(math.log(base)))
    if not base.is_integer() or exponent.name in t.of_score:
        return power
    size = t.call("exp", abs(exponent) * t.literal(math.log(base)))
    whole = t.call("floor", size + t.literal(0.5))
    exact = t.call("where", exponent < t.literal(0), t.literal(1) / whole, whole)
    return t.call("where", t.call("floor", exponent) == exponent, exact, power)


def _integer_power(t: _Trace, base: int, exponent: Any) -> Any:
    """As in PyTorch, a negative exponent gives 0."""
    one, power = t.literal(1), t.literal(1)
    if base == 2:
        return t.call("shl", one, exponent)
    for bit in range(6):
        factor = (pow(base, 1 << bit, 2**64) + 2**63) % 2**64 - 2**63
        power = power * t.call("where", exponent & t.literal(1 << bit), t.literal(factor), one)
    return t.call("where", exponent < t.literal(0), t.literal(int(base == 1)), power)


def _power(t: _Trace, base: Any, exponent: Any) -> Any:
    if isinstance(exponent, _Symbol) and isinstance(base, numbers.Real) and float(base) > 0:
        if isinstance(base, numbers.Integral) and not exponent.dtype.is_floating_point:
            return _integer_power(t, int(base), exponent)
        return _exponential(t, float(base), exponent)
    if not isinstance(exponent, (int, float)):
        _refuse("a power whose exponent is no number, and whose base is no positive one")
    if exponent < 0:
        return t.call("div", t.literal(1), _power(t, base, -exponent))
    if exponent == 0.5:
        return t.call("sqrt", base)
    if exponent != int(exponent):
        return t.call("exp", t.call("mul", t.call("log", base), exponent))
    base = t.call("real", base) if isinstance(exponent, float) else base
    if exponent < 2:
        return base if exponent else t.literal(1)
    half = _power(t, base, int(exponent) // 2)
    return half * half * base if exponent % 2 else half * half


def _clamp(t: _Trace, x: Any, min: Any = None, max: Any = None) -> Any:
    x = x if min is None else t.call("max", x, min)
    return x if max is None else t.call("min", x, max)


def _sigmoid(t: _Trace, x: Any) -> Any:
    small, one = t.call("exp", -t.call("abs", x)), t.literal(1)
    return t.call("where", x < t.literal(0), small, one) / (one + small)


def _plain(function: str) -> Callable[..., Any]:
    return lambda t, *operands: t.call(function, *operands)


def _logical(function: str) -> Callable[..., Any]:
    return lambda t, *operands: t.call(function, *(_to(t, each, torch.bool) for each in operands))


_SAME_NAMES = (
    "add sub mul and or xor eq ne lt le gt ge neg abs min max floor exp log log2 tanh sqrt"
)
_CONVERSIONS = "bool int long float double half bfloat16"
_OTHER_NAMES = {
    "bitwise_and": "and", "bitwise_or": "or", "bitwise_xor": "xor", "bitwise_not": "not",
    "invert": "not", "lshift": "shl", "rshift": "shr", "minimum": "min", "maximum": "max",
    "truediv": "div", "true_divide": "div", "where": "where", "greater": "gt", "less": "lt",
    "greater_equal": "ge", "less_equal": "le", "not_equal": "ne",
}  # fmt: skip
# By PyTorch's names. A divisor of integers is compiled in, which makes the division cheap.
_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: _plain(name) for name in _SAME_NAMES.split()},
    **{name: _plain(function) for name, function in _OTHER_NAMES.items()},
    **{f"logical_{name}": _logical(name) for name in ("and", "or", "xor", "not")},
    **dict.fromkeys(("floordiv", "floor_divide"), lambda t, a, b: _divide(t, a, b, "floor")),
    **dict.fromkeys(("mod", "remainder"), lambda t, a, b: t.call("mod", a, _divisor(t, b))),
    **{name: _conversion(getattr(torch, name)) for name in _CONVERSIONS.split()},
    **dict.fromkeys(("to", "type_as"), _to),
    **dict.fromkeys(("clamp", "clip", "clamp_min"), _clamp),
    **dict.fromkeys(("full_like", "new_tensor"), _filled),
    "clamp_max": lambda t, x, max: _clamp(t, x, None, max),
    "getitem": _index,
    "type": _type,
    "div": _divide,
    "pow": _power,
    "sigmoid": _sigmoid,
    "square": lambda t, x: x * x,
    "exp2": lambda t, x: _power(t, 2.0, x),
    "rsqrt": lambda t, x: _power(t, x, -0.5),
    "reciprocal": lambda t, x: _power(t, x, -1),
    "ceil": lambda t, x: -t.call("floor", -x),
    "relu": lambda t, x, inplace=False: t.call("where", x <= t.literal(0), t.literal(0), x),
    "masked_fill": lambda t, x, mask, value: t.call("where", mask, _to(t, value, x), x),
    "ones_like": lambda t, x, **options: _filled(t, x, 1, **options),
    "zeros_like": lambda t, x, **options: _filled(t, x, 0, **options),
    "new_ones": lambda t, x, size, **options: _filled(t, x, 1, **options),
    "new_zeros": lambda t, x, size, **options: _filled(t, x, 0, **options),
    "new_full": lambda t, x, size, fill_value, **options: _filled(t, x, fill_value, **options),
}


def _apply(t: _Trace, name: str, *operands: Any, **options: Any) -> Any:
    if name not in _OPERATIONS:
        _refuse(name)
    try:
        return _OPERATIONS[name](t, *operands, **options)
    except TypeError:
        _refuse(f"{name} with such arguments")


def _apply_function(t: _Trace, func: Any, args: Any, kwargs: Any) -> Any:
    name = func.__name__
    if func is Tensor.where:
        args = args[1], args[0], *args[2:]
    elif name in ("__rsub__", "__rdiv__", "__rfloordiv__", "__rmod__"):
        name, args = name[3:], args[::-1]
    # Such as add_, which would write to a captured tensor.
    is_in_place = name.endswith("_") and not func.__name__.startswith("_")
    return _apply(t, name if is_in_place else name.strip("_"), *args, **kwargs)


class _Symbol:
    """One element. It is no sequence, or PyTorch would take it for several indices."""

    __array_ufunc__ = None
    device, shape, ndim = torch.device("cpu"), torch.Size(), 0

    def __init__(self, trace: _Trace, name: str, dtype: torch.dtype) -> None:
        self.trace, self.name, self.dtype = trace, name, dtype

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = [
            *args,
            *kwargs.values(),
            *(x for each in args if type(each) is tuple for x in each),
        ]
        trace = next((each.trace for each in given if isinstance(each, cls)), None)
        return _apply_function(trace or _refuse(func.__name__), func, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *operands, **options: _apply(self.trace, name, self, *operands, **options)

    def where(self, condition: Any, other: Any) -> Any:
        return self.trace.call("where", condition, self, other)

    def __bool__(self) -> NoReturn:
        _refuse("a branch on a traced value (use torch.where, & and |)")

    def __index__(self) -> NoReturn:
        _refuse("a traced value as a Python number or an index of a list (index a tensor)")

    def __hash__(self) -> NoReturn:
        _refuse("a traced value as the key of a set or a dict (index a tensor)")


class _Literal(_Symbol):
    """It promotes as a Python number does."""


_UNREFLECTED = "eq ne lt le gt ge neg abs invert"
_REFLECTED = "add sub mul truediv floordiv mod pow and or xor lshift rshift"


def _add_operators() -> None:
    def operator(name: str) -> Callable[..., Any]:
        return lambda self, *other: _apply(self.trace, name, self, *other)

    def reflected(name: str) -> Callable[..., Any]:
        return lambda self, other: _apply(self.trace, name, other, self)

    for name in _UNREFLECTED.split():
        setattr(_Symbol, f"__{name}__", operator(name))
    for name in _REFLECTED.split():
        setattr(_Symbol, f"__{name}__", operator(name))
        setattr(_Symbol, f"__r{name}__", reflected(name))


_add_operators()


class _Part:
    """A tensor that has only some of its indices so far."""

    def __init__(self, trace: _Trace, tensor: Tensor, indices: tuple[Any, ...]) -> None:
        self.trace, self.tensor, self.indices = trace, tensor, indices

    def __getitem__(self, given: Any) -> Any:
        return _index(self.trace, self.tensor, given, self.indices)

    def _refuse(self, *other: object) -> NoReturn:
        raise InputError(_SEVERAL)

    __eq__ = __ne__ = __bool__ = _refuse


class _Following(TorchFunctionMode):
    """For a trace that is kept: what is computed from captured tensors alone would go stale."""

    def __init__(self, trace: _Trace) -> None:
        super().__init__()
        self.trace = trace
        self.constants: dict[int, Tensor] = {}  # that the function made itself

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.__name__
        result, given = func(*args, **kwargs), tree_leaves((args, kwargs))
        captured = [x for x in given if isinstance(x, Tensor) and id(x) not in self.constants]
        if not captured or name.startswith("new_") or name.endswith("_like"):
            self.constants[id(result)] = result
            return result
        made = [each for each in tree_leaves(result) if isinstance(each, Tensor)]
        are_views = all(a.untyped_storage() is b.untyped_storage() for a in made for b in captured)
        if are_views and name not in _READS:
            return result
        if name in _READS or any(each.numel() != 1 for each in made):
            raise InputError(
                f"it applies {name.strip('_')} to a captured tensor, whose changes trace_mod would "
                "then miss; index the tensor first, or compute that outside the function"
            )
        return _apply_function(self.trace, func, args, kwargs)


# torch.compiler.disable would import the compiler with this module.
@torch._disable_dynamo  # type: ignore[attr-defined]
def traced(function: Any, kind: str, is_kept: bool = False) -> TracedMod:
    """`kind` is score_mod or mask_mod."""
    name = f"the {kind} {getattr(function, '__name__', None) or type(function).__name__}"
    trace = _Trace()
    symbols = [_Symbol(trace, each, torch.int64) for each in "bhqk"]
    if kind == "score_mod":
        symbols.insert(0, _Symbol(trace, "score", torch.float32))
    try:
        with _Following(trace) if is_kept else contextlib.nullcontext():
            result = trace.word(function(*symbols))
    except (InputError, TypeError, AttributeError, ValueError, LookupError, RuntimeError) as error:
        raise InputError(f"{name} cannot be traced: {error}") from error
    text = f"{''.join(trace.statements)}result={result};"
    return TracedMod(name, text, tuple(trace.operands), "q" in trace.used, "h" in trace.used)


def trace_mod(function: Callable[..., Any]) -> TracedMod:
    """Traces a `score_mod` or a `mask_mod` once, for `attention` to take in its place.

    That saves tracing it in each call, and is needed under `fullgraph=True`. The result follows
    the values of the tensors that the function captured, but not its Python numbers.
    """
    parameters = inspect.signature(function).parameters.values()
    count = sum(each.default is each.empty for each in parameters)
    return traced(function, "score_mod" if count == 5 else "mask_mod", True)
