"""LoRA on block-sparse and quantized layers, with PEFT. docs/huggingface.md is the manual.

It is imported when PEFT first meets such a layer.
"""

import functools
import warnings
from typing import Any

import torch
from peft.tuners import lora
from peft.tuners.tuners_utils import _maybe_include_all_linear_layers, check_adapters_to_merge
from torch import Tensor, nn

from ._errors import InputError
from .torch import _blocks
from .torch._composites._base import Composite
from .torch._convolution._layer import BlockSparseConv
from .torch._layer import BlockSparseLinear
from .torch._models._convert import swap_back
from .torch._models._swaps import finish_swaps
from .torch._quantized import QuantizedLinear
from .torch._saved import is_conv1d
from .torch._zeros._kept import kept_zeros

__all__ = ["LoraLinear", "MergeWarning", "merge"]

_LAYERS = (BlockSparseLinear, QuantizedLinear)


class MergeWarning(UserWarning):
    """Some of an adapter's update did not fit the layer's mask or codes."""


def _check_plain(config: Any) -> None:
    start = config.init_lora_weights
    if start not in (True, False, "gaussian", "orthogonal", "eva"):
        raise InputError(
            f"init_lora_weights={start!r} rewrites a dense weight; apply it before sparsify"
        )
    if config.use_dora:
        raise InputError("DoRA needs a dense weight; use plain LoRA, or call densify first")


def _requantized(layer: QuantizedLinear, weight: Tensor) -> QuantizedLinear:
    settings: dict[str, Any] = layer._packed.format
    made = QuantizedLinear.from_dense(weight, layer.mask, layer.bias, **settings)
    made._dense_class = layer._dense_class
    return made.train(layer.training)


class LoraLinear(lora.Linear):
    """PEFT's layer, with a merge that keeps the base layer's mask and quantization."""

    base_layer: Any
    fan_in_fan_out: bool

    def __init__(self, base_layer: Any, adapter_name: str, config: Any, **options: Any) -> None:
        if isinstance(base_layer, BlockSparseConv):
            raise InputError(
                "a block-sparse convolution takes no adapter; exclude it from sparsify"
            )
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Unsupported layer type")
            super().__init__(base_layer, adapter_name, config=config, **options)
        self.fan_in_fan_out = config.fan_in_fan_out = is_conv1d(base_layer._dense_class)

    def update_layer(
        self, adapter_name: str, r: int, lora_alpha: int, config: Any, **options: Any
    ) -> None:
        if isinstance(self.base_layer, _LAYERS):
            _check_plain(config)
        if isinstance(self.base_layer, QuantizedLinear) and self.base_layer.has_epilogue:
            raise InputError("the layer's activation or FP8 output would come before the adapter")
        super().update_layer(adapter_name, r, lora_alpha, config=config, **options)

    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        if not isinstance(self.base_layer, _LAYERS):
            super().merge(safe_merge, adapter_names)
        elif lost := self._merge(adapter_names):
            warnings.warn(
                f"merging lost {lost:.0%} of an adapter's update, by norm, to the layer's mask or "
                "codes; maskforge.peft.merge(model, densify=True) loses nothing",
                MergeWarning,
                stacklevel=2,
            )

    @torch.no_grad()
    def unmerge(self) -> None:
        if not isinstance(self.base_layer, _LAYERS) or not self.merged:
            super().unmerge()
            return
        if formers := vars(self).pop("_unmerged", None):
            self.base_layer = formers[0].to(self.base_layer.weight)
        else:
            update, bias = self._update(self.merged_adapters)
            self._add(-update, None if bias is None else -bias)
        vars(self).pop("_zeros", None)
        self.merged_adapters.clear()

    @torch.no_grad()
    def _merge(self, adapter_names: list[str] | None) -> float:
        """Gives the norm of what was lost, over that of the update."""
        names = [
            name for name in check_adapters_to_merge(self, adapter_names) if name in self.lora_A
        ]
        if not names:
            return 0
        update, bias = self._update(names)
        lost = self._add(update, bias)
        self.merged_adapters += names
        return float(lost.norm() / update.norm()) if update.any() else 0

    def _update(self, names: list[str]) -> tuple[Tensor, Tensor | None]:
        """Of the matrix [outputs, inputs], in float32 or wider, and of the bias."""
        base = self.base_layer
        if self.lora_variant.keys() & set(names):
            raise InputError("only plain LoRA merges into a sparse or quantized layer; densify it")
        if getattr(base, "weight_gates", None) is not None:
            raise InputError("the layer has gates; call freeze() to fold them in before merging")
        base._check_whole("merge its adapter")
        wide = torch.promote_types(base.weight.dtype, torch.float32)
        update: Any = sum(self.get_delta_weight(name).to(wide) for name in names)
        if not update.isfinite().all():
            raise InputError(f"the update of {', '.join(names)} is not finite")
        biases: Any = [self.lora_B[n].bias * self.scaling[n] for n in names if self.lora_bias[n]]
        if biases and base.bias is None:
            raise InputError("the adapter has a bias, but the layer has none to merge it into")
        bias = torch.stack(biases).sum(0) if biases else None
        return update.T if self.fan_in_fan_out else update, bias

    def _add(self, update: Tensor, bias: Tensor | None) -> Tensor:
        """Gives what did not fit."""
        base, mask = self.base_layer, self.base_layer.mask
        if isinstance(base, QuantizedLinear):
            wanted = base.to_dense() + update
            self.base_layer = _requantized(base, wanted.to(base.weight.dtype))
            vars(self).setdefault("_unmerged", [base])  # in a list, so that it is no submodule
            lost: Tensor = wanted - self.base_layer.to_dense()
        else:
            slots, fitting = base.slots, update
            # They are noted, since an update may cancel a value, which unmerging must restore.
            if not self.merged and (zeros := kept_zeros(base._sparsity, base.weight)) is not None:
                vars(self)["_zeros"] = _blocks.scatter(zeros[slots], mask).cpu()
            if "_zeros" in vars(self):
                fitting = update.masked_fill(vars(self)["_zeros"].to(update.device), 0)
            stored = _blocks.gather(fitting, mask, mask.blocks)
            base.weight[slots] = (base.weight[slots] + stored).to(base.weight.dtype)
            lost = update - _blocks.scatter(stored, mask)
        if bias is not None:
            self.base_layer.bias += bias
        return lost


def merge(model: Any, *, densify: bool = False) -> tuple[nn.Module, dict[str, float]]:
    """As a PeftModel's `merge_and_unload`, and says what each of maskforge's layers lost.

    Args:
        densify: Makes the adapted layers dense first, so that nothing is lost.

    Returns:
        The base model, and by layer the norm of what was lost over that of the update.
    """
    base = model.get_base_model()
    layers = {
        name: layer
        for name, layer in base.named_modules()
        if isinstance(layer, LoraLinear) and isinstance(layer.base_layer, _LAYERS)
    }
    if densify:
        for layer in layers.values():
            if layer.merged:
                layer.unmerge()
        swap_back(base, {f"{name}.base_layer": layer.base_layer for name, layer in layers.items()})
    with warnings.catch_warnings():
        warnings.filterwarnings(
            "ignore", "(All adapters are a|A)lready (following adapters were )?merged"
        )
        lost = {name: 0 if densify else layer._merge(None) for name, layer in layers.items()}
        merged = model.merge_and_unload()
    finish_swaps(merged)
    return merged, lost


def update_adapters(model: nn.Module) -> None:
    """For adapters whose base layers were swapped under them."""
    for module in model.modules():
        if type(module) is lora.Linear and isinstance(module.base_layer, _LAYERS):
            module.__class__ = LoraLinear


def _names_of_layers(model: Any) -> set[str]:
    """Those that "all-linear" would stand for if they were dense."""
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    convolutions = (each for each in model.modules() if isinstance(each, BlockSparseConv))
    others = {head, *convolutions}
    return {
        name
        for name, layer in model.named_modules()
        if isinstance(layer, _LAYERS) and layer not in others and not name.endswith(".base_layer")
    }


def _check_parameters(model: nn.Module, config: Any) -> None:
    """PEFT passes over a parameter that it does not find."""
    for path, module in model.named_modules():
        for source in module._sources.values() if isinstance(module, Composite) else ():
            name = f".{path}.{source.weight}"
            if any(name.endswith(f".{each}") for each in config.target_parameters or ()):
                raise InputError(
                    f"{name[1:]} is converted, and takes no adapter; leave it out of the targets, "
                    "or exclude it from sparsify and quantize"
                )


def _watch_injections() -> None:
    """PEFT takes other kinds of layer only through each config, so this tells each of ours."""
    kind: Any = lora.LoraModel
    inject = kind.inject_adapter

    @functools.wraps(inject)
    def inject_adapter(
        tuner: Any, model: Any, adapter_name: str, *others: Any, **options: Any
    ) -> None:
        config = tuner.peft_config[adapter_name]
        _check_parameters(model, config)
        if any(isinstance(each, _LAYERS) for each in model.modules()):
            known = config._custom_modules or {}
            config._register_custom_module(dict.fromkeys(_LAYERS, LoraLinear) | known)
            if str(config.target_modules).lower() == "all-linear":
                _maybe_include_all_linear_layers(config, model)
                config.target_modules |= _names_of_layers(model)
        inject(tuner, model, adapter_name, *others, **options)
        _check_parameters(model, config)  # it turns some modules' names into experts' parameters

    kind.inject_adapter = inject_adapter


_watch_injections()
