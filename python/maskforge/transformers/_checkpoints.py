"""The quantizer through which transformers saves and loads block-sparse and quantized models."""

import copy
import re
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils import cached_file
from transformers.utils.quantization_config import QuantizationConfigMixin

from .. import _native
from .._errors import InputError
from ..torch._composites._base import Composite
from ..torch._composites._experts import Experts
from ..torch._format import COMPANIONS
from ..torch._models._checkpoint import complete_ties
from ..torch._models._restore import (
    State,
    dense_shapes,
    in_present_names,
    is_sparse_in,
    modules_when_open,
    restore_layers,
)
from ..torch._models._stored import DATABASE, StoredTensors, use_database
from ..torch._models._swaps import has_held_layers
from ..torch._models._ties import joined
from ..torch._tracking._module import HeldModule
from ..torch._tracking._writes import is_watchable

_METHOD, _VERSION = "maskforge", 2
_FORMER_BUFFERS = r"(^|\.)(rotary_emb\.inv_freq|position_ids)$"  # older checkpoints have them


@register_quantization_config(_METHOD)
class MaskforgeConfig(QuantizationConfigMixin):
    """What config.json has. Each layer's mask and format are among its tensors."""

    def __init__(self, version: int = _VERSION, quant_method: str = _METHOD) -> None:
        if version not in range(1, _VERSION + 1):
            raise InputError(
                f"the checkpoint has version {version!r} of the format; upgrade maskforge"
            )
        self.quant_method, self.version = quant_method, version


def trust_kernels(name_or_path: _native.Path, **hub_options: Any) -> None:
    """Takes winners from the `maskforge.db` in a model's folder or repository, from now on.

    It holds machine code, which this process will run. The options are such as `revision`.
    """
    found = cached_file(
        name_or_path, DATABASE, _raise_exceptions_for_missing_entries=False, **hub_options
    )
    use_database(Path(found) if found else Path(name_or_path, DATABASE))


def name_format(model: nn.Module) -> None:
    """Has `save_pretrained` name the format for as long as the model has our layers."""
    configs = (vars(each).get("config") for each in model.modules())
    config = next((each for each in configs if isinstance(each, PreTrainedConfig)), None)
    if config is None:
        return
    named = dict(getattr(config, "quantization_config", None) or {}).get("quant_method")
    is_ours = has_held_layers(model)
    models = [each for each in model.modules() if isinstance(each, PreTrainedModel)]
    if is_ours and not any(hasattr(each, "hf_quantizer") for each in models):
        config.quantization_config = MaskforgeConfig().to_dict()
    elif not is_ours and named == _METHOD and models:
        del config.quantization_config
    for own in (each.__dict__ for each in models):
        # It would rename, cut and join tensors as the first release of the model had them.
        if is_ours:
            own.setdefault("_maskforge_conversions", own.get("_weight_conversions"))
            own["_weight_conversions"] = []
        elif "_maskforge_conversions" in own:
            own["_weight_conversions"] = own.pop("_maskforge_conversions")


def _known_names(model: nn.Module) -> dict[str, bool]:
    """Those that its tensors have while its modules are open, or closed."""
    names = [*model.state_dict()]
    for path, module in modules_when_open(model):
        names.append(joined(path, "weight"))
        for source in module._sources.values() if isinstance(module, Composite) else ():
            names += [joined(path, key) for key in (source.weight, source.bias) if key]
    return dict.fromkeys(names, True)


class _Renaming:
    """How `from_pretrained` would name a checkpoint's tensors in a model.

    Attributes:
        transforms: Those given, or none if the checkpoint has the model's own names.
    """

    def __init__(self, model: Any, saved: State, transforms: list[Any]) -> None:
        self._model, self._saved, self._known = model, saved, _known_names(model)
        keys = {self._split(name)[0] for name in saved}

        def matches(given: list[Any]) -> int:
            return sum(self._renamed(key, given)[0] in self._known for key in keys)

        has_layers = any(name.endswith("weight_row_start") for name in saved)
        self.transforms = [] if has_layers and matches([]) >= matches(transforms) else transforms

    def _split(self, name: str) -> tuple[str, str | None]:
        """A layer's tensors follow its `weight`: that name, and what they have in place of it."""
        if found := re.fullmatch(
            rf"(.*?)((\.matrices\.\d+)?\.weight)({'|'.join(COMPANIONS)})?", name
        ):
            path, weight, _, suffix = found.groups("")
            if f"{path}{weight}_row_start" in self._saved:
                return f"{path}.weight", weight + suffix
        return name, None

    def _renamed(self, key: str, transforms: list[Any]) -> tuple[str, str | None]:
        converters = [each for each in transforms if isinstance(each, WeightConverter)]
        renamings = [each for each in transforms if not isinstance(each, WeightConverter)]
        prefix = self._model.base_model_prefix
        name, pattern = rename_source_key(key, renamings, converters, prefix, self._known)
        return self._renamed(key, []) if transforms and name not in self._known else (name, pattern)

    def state(self, converts: bool) -> State:
        """Without `converts`, it lacks the tensors that would have to be cut or joined."""
        state: State = {}
        pending: dict[str, Any] = {}
        for old in sorted(self._saved, key=dot_natural_key):
            key, tail = self._split(old)
            name, pattern = self._renamed(key, self.transforms)
            if pattern is None:
                state[name.removesuffix(".weight") + tail if tail else name] = self._saved[old]
            elif tail:
                raise InputError(f"{old} holds blocks, which cannot be cut or joined into {name}")
            elif converts:
                if name not in pending:
                    pending[name] = copy.deepcopy(self._converter(pattern))
                pending[name].add_tensor(name, old, pattern, self._saved[old])
        for name, converter in pending.items():
            made = converter.convert(name, model=self._model, config=self._model.config)
            state |= {key: own[0] if isinstance(own, list) else own for key, own in made.items()}
        return state

    def _converter(self, pattern: str) -> Any:
        converters = (each for each in self.transforms if isinstance(each, WeightConverter))
        return next(each for each in converters if pattern in each.source_patterns)


@torch.no_grad()
def in_models_names(model: Any, saved: State) -> State:
    """Renames, cuts, joins, drops and computes tensors as `from_pretrained` does."""
    if not isinstance(model, PreTrainedModel):
        return saved
    state = _Renaming(model, saved, get_model_conversion_mapping(model)).state(converts=True)
    own, patterns = _known_names(model), model._keys_to_ignore_on_load_unexpected or ()
    ignored = re.compile("|".join([_FORMER_BUFFERS, *patterns]))
    state = {key: x for key, x in state.items() if key in own or not ignored.search(key)}
    for name in own.keys() & set(model._keys_to_ignore_on_save or ()) - state.keys():
        path, _, key = name.rpartition(".")
        module = model.get_submodule(path)
        if getattr(module, key).is_meta:
            module = copy.deepcopy(module).to_empty(device="cpu")
            _owner(model, path)._init_weights(module)
        state[name] = getattr(module, key).detach()
    return state


def _owner(model: nn.Module, path: str) -> Any:
    """The nearest of transformers' models that holds the module, or None."""
    steps = path.split(".")
    above = (model.get_submodule(".".join(steps[:depth])) for depth in range(len(steps), -1, -1))
    return next((each for each in above if isinstance(each, PreTrainedModel)), None)


@torch.no_grad()
def compute_buffers(model: nn.Module, path: str, names: list[str]) -> bool:
    """Those of one module that no checkpoint has, if its model knows how."""
    module, owner = model.get_submodule(path), _owner(model, path)
    if owner is None:
        return False
    for name in names:
        setattr(module, name, torch.zeros_like(getattr(module, name), device="cpu"))
    owner._init_weights(module)
    return True


def _tie_layers(model: Any, state: State) -> None:
    """An empty model's weights are not tied yet, and its files have one name for each."""
    for names in model.all_tied_weights_keys.items():
        if any(f"{name}_row_start" in state for name in names):
            target, source = (model.get_submodule(name.rpartition(".")[0]) for name in names)
            target.weight = source.weight
    saved = set(state)
    complete_ties(state, model.state_dict(keep_vars=True))
    known = model._keys_to_ignore_on_load_missing or ()
    model._keys_to_ignore_on_load_missing = {*known, *map(re.escape, state.keys() - saved)}


def _keep_from_initializing(model: nn.Module, state: State) -> None:
    """A model's `_init_weights` would look for the parameters that open modules no longer have."""
    for path, module in model.named_modules():
        own = [*module.named_parameters(path, False), *module.named_buffers(path, False)]
        is_loaded = all(name in state for name, _ in own)
        holds_open = any(isinstance(each, Composite) for each in module.children())
        if isinstance(module, HeldModule | Composite) or (holds_open and is_loaded):
            vars(module)["_is_hf_initialized"] = True


def _shapes(model: nn.Module) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in model.state_dict().items()}


@register_quantizer(_METHOD)
class MaskforgeQuantizer(HfQuantizer):
    """It swaps the empty model's layers by the files' masks, and transformers loads the values."""

    is_trainable = is_compileable = True

    def __init__(self, quantization_config: MaskforgeConfig, **options: Any) -> None:
        # Otherwise transformers leaves some tensors in their saved type, whatever `dtype` says.
        super().__init__(quantization_config, **options | {"pre_quantized": False})

    def is_serializable(self) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        files = options.get("checkpoint_files")
        if not files or not all(str(file).endswith(".safetensors") for file in files):
            raise InputError("maskforge's layers are loaded from safetensors files only")
        self._model, self._stored = model, StoredTensors(files)

    def update_weight_conversions(self, weight_conversions: list[Any], *_: Any) -> list[Any]:
        """Only here are all renamings known, with the caller's `key_mapping`."""
        model = self._model
        renaming = _Renaming(model, self._stored.mapped, copy.deepcopy(weight_conversions))
        saved = renaming.state(converts=False)
        _tie_layers(model, saved)
        self._state = state = in_present_names(model, saved)
        found = dense_shapes(model, state)
        for name, shape in dense_shapes(model, in_present_names(model, model.state_dict())).items():
            is_ours = is_sparse_in(state, name.removesuffix(".weight"))
            if is_ours and found[name] != shape:
                raise InputError(f"{name} is {found[name]} in the files, but {shape} in the model")
        restore_layers(model, state)
        _keep_from_initializing(model, state)
        self._shapes = _shapes(model)
        return weight_conversions if renaming.transforms else []

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> Any:
        for path, module in model.named_modules():
            if isinstance(module, HeldModule):
                weight, saved = module.weight, self._state.get(f"{path}.weight")
                # In the file's own memory, values may be too poorly aligned for the kernels.
                if saved is not None and weight.is_cpu and not is_watchable(weight):
                    weight.data = self._stored.copy(saved, dtype=weight.dtype)
                module._attach()
                module._moved()
            elif isinstance(module, Experts):
                # `torch.export.save` fails on an empty view of a file.
                module._buffers["down_proj"] = torch.empty_like(module.get_buffer("down_proj"))
        for name, shape in _shapes(model).items():
            if shape != self._shapes.get(name, shape):
                raise InputError(
                    f"{name} is {shape} in the files, but {self._shapes[name]} in the model"
                )
        # Like any model that `sparsify` has converted, it may then be cast and trained.
        self.remove_quantization_config(model)
        vars(model).pop("_maskforge_conversions", None)
        name_format(model)
        del self._model, self._stored, self._state
        return model
