"""What every swap of a model's layers has to mind."""

import importlib
import re
import sys
from typing import Any

from torch import nn

from ..._errors import InputError
from .._tracking._module import HeldModule
from ._readers import update_views

_OLDEST = {"transformers": (5, 17), "peft": (0, 19), "diffusers": (0, 36)}
# These read their layers' weights as matrices on a fast path, unless the attribute is false.
FAST_PATHS = (
    (nn.TransformerEncoderLayer, "activation_relu_or_gelu"),
    (nn.TransformerEncoder, "use_nested_tensor"),
)


def replace(model: nn.Module, name: str, module: nn.Module) -> None:
    parent, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(parent), attribute, module)


def has_hooks(module: Any) -> bool:
    hooks = [own for name, own in vars(module).items() if name.endswith("_hooks")]
    if (weight := getattr(module, "weight", None)) is not None:
        hooks += [weight._backward_hooks, weight._post_accumulate_grad_hooks]
    return any(hooks) or "forward" in vars(module)


def has_held_layers(model: nn.Module) -> bool:
    return any(isinstance(each, HeldModule) for each in model.modules())


def check_not_wrapped(model: nn.Module) -> None:
    if any(isinstance(each, nn.parallel.DistributedDataParallel) for each in model.modules()):
        raise InputError(
            "DistributedDataParallel would keep the old weights; swap layers before wrapping"
        )


def _update_fast_paths(model: nn.Module) -> None:
    for module in model.modules():
        for kind, switch in FAST_PATHS:
            if not isinstance(module, kind):
                continue
            own = vars(module)
            if has_held_layers(module):
                own.setdefault("_maskforge_fast_path", own[switch])
                own[switch] = False
            else:
                own[switch] = own.pop("_maskforge_fast_path", own[switch])


def shortfall(library: str) -> str:
    """Empty unless the library, which is imported, is too old."""
    version, (major, minor) = sys.modules[library].__version__, _OLDEST[library]
    is_old = [*map(int, re.findall(r"\d+", version)[:2])] < [major, minor]
    return f"{library} {major}.{minor} or later, and not {version}" if is_old else ""


def integration(model: nn.Module, library: str) -> Any:
    """Our module for a library whose classes the model has; None also if that is too old."""
    kinds = {type(each) for each in model.modules()} if library in sys.modules else ()
    if not any(
        base.__module__.startswith(f"{library}.") for kind in kinds for base in kind.__mro__
    ):
        return None
    return None if shortfall(library) else importlib.import_module(f"...{library}", __package__)


def finish_swaps(model: nn.Module) -> None:
    """Brings the modules around the layers up to date."""
    _update_fast_paths(model)
    update_views(model)
    if transformers := integration(model, "transformers"):
        transformers.name_format(model)
    if peft := integration(model, "peft"):
        peft.update_adapters(model)
