"""Running a model on a user's calls, and reading what it returns."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..._errors import InputError
from .._models._modes import in_eval_mode
from ._products import fast_products

_HELD_OUT_ONE_IN = 8


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Goes through tuples, lists and dictionaries, and leaves other objects as they are."""
    if isinstance(value, Tensor):
        return function(value)
    if type(value) in (tuple, list):
        return type(value)(map_tensors(function, each) for each in value)
    if type(value) is dict:
        return {key: map_tensors(function, each) for key, each in value.items()}
    return value


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | tuple | list):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(each)


def checked_calls(argument: str, given: Any) -> list[Any]:
    """A list of tuples of arguments, and of dictionaries of keywords."""
    calls = given if isinstance(given, list) else [given]
    if not calls:
        raise InputError(f"{argument} is empty; give at least one call of the model")
    for number, call in enumerate(calls):
        if not isinstance(call, Tensor | tuple | Mapping):
            raise InputError(
                f"call {number} of {argument} is a {type(call).__name__}; give a list, each item "
                "of which is a tensor, a tuple of arguments or a mapping of keywords"
            )
        if any(each.isnan().any() for each in tensors_in(call)):
            raise InputError(f"call {number} of {argument} holds NaN")
    calls = [(call,) if isinstance(call, Tensor) else call for call in calls]
    return [dict(call) if isinstance(call, Mapping) else tuple(call) for call in calls]


def split_calls(argument: str, given: Any, held_out: Any) -> tuple[list[Any], list[Any]]:
    """The calls to learn from and those to measure on, by default the last eighth."""
    calls = checked_calls(argument, given)
    if held_out is not None:
        is_none = isinstance(held_out, list) and not held_out
        return calls, [] if is_none else checked_calls("held_out", held_out)
    used = max(len(calls) - max(len(calls) // _HELD_OUT_ONE_IN, 1), 1)
    return calls[:used], calls[used:]


def run(model: nn.Module, call: Any) -> Any:
    """Host tensors are copied to the model's device. The model cannot change the caller's."""
    device = next(model.parameters()).device
    call = map_tensors(lambda each: each.to(device if each.is_cpu else None, copy=True), call)
    with fast_products(device):
        return model(**call) if isinstance(call, dict) else model(*call)


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eager evaluation mode, with no gradient for any parameter."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(in_eval_mode(model))
        if "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance"):
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        for parameter in model.parameters():
            if parameter.requires_grad and not parameter.is_inference():
                stack.callback(parameter.requires_grad_, True)
                parameter.requires_grad_(False)
        yield


def _field(output: Any, name: str) -> Tensor | None:
    value = output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)
    return value if isinstance(value, Tensor) else None


def loss_of(output: Any) -> Tensor | None:
    """A field `loss`, or a scalar that is returned alone or first."""
    if (loss := _field(output, "loss")) is not None:
        return loss.mean()
    first = output[0] if isinstance(output, tuple | list) and output else output
    is_scalar = isinstance(first, Tensor) and first.ndim == 0 and first.is_floating_point()
    return first if is_scalar else None


def logits_of(output: Any) -> Tensor | None:
    """A single logit is a regression's result, and no distribution."""
    logits = _field(output, "logits")
    return logits if logits is not None and logits.ndim and logits.shape[-1] > 1 else None


def prediction_of(output: Any) -> Tensor:
    """Logits without their common offset, else the first floating-point result, or the loss."""
    if (logits := logits_of(output)) is not None:
        logits = widened(logits).nan_to_num(float("nan"), neginf=0)
        return logits - logits.mean(-1, keepdim=True)
    fields = vars(output) if hasattr(output, "__dataclass_fields__") else output
    results = [each for each in tensors_in(fields) if each.is_floating_point()]
    if not results:
        raise InputError(
            f"the model returned a {type(output).__name__} with no floating-point tensor; wrap it "
            "in a module that returns its logits or its loss"
        )
    return widened(next((each for each in results if each.ndim), results[0]))


def widened(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def token_rows(values: Tensor, call: Any) -> Tensor:
    """[tokens, features], without the padding that the call's attention mask marks."""
    names = ("attention_mask", "decoder_attention_mask") if isinstance(call, dict) else ()
    masks = [
        mask.to(values.device, torch.bool)
        for name in names
        if isinstance(mask := call.get(name), Tensor) and mask.shape == values.shape[:-1]
    ]
    # Sources and targets of one length cannot be told apart, so either mask keeps a token.
    if masks and not (kept := masks[0] | masks[-1]).all():
        return values[kept]
    return values.reshape(-1, values.shape[-1] if values.ndim else 1)


def agrees(got: Tensor, wanted: Tensor, dtype: torch.dtype) -> bool:
    """Whether they differ by no more than another order of summation in `dtype` explains."""
    tolerance = max(torch.finfo(dtype).eps ** 0.5, 2e-3)  # float32 may be multiplied as TF32
    if got.shape != wanted.shape:
        return False
    return bool((widened(got) - widened(wanted)).norm() <= tolerance * widened(wanted).norm())
