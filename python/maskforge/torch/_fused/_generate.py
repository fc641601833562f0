"""What takes the place of a fused model's `generate`.

transformers prepares each call, and hands it over through its `custom_generate`. One that asks for
more than the step gives is made again without that, and so takes transformers' own loop.
"""

import contextlib
import inspect
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ... import _settings
from ..._errors import Error
from .._tracking import _graphs
from ._architectures import has_hooks, is_stock
from ._block import CACHE_NAMES, FusedBlock, is_watched, state_of
from ._cache import capacity_for, length_of
from ._choice import Chooser, Rules, _stock_name
from ._loop import Loop
from ._parts import Parts
from ._product import epsilon_of
from ._prompt import prefill
from ._step import Step

_MODELS = ("LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM")
_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer")
_OWN_LOOP = ("custom_generate", "assistant_model", "synced_gpus", "position_ids", "tokenizer")
_INPUTS = {
    *CACHE_NAMES,
    "attention_mask",
    "position_ids",
    "inputs_embeds",
    "use_cache",
    "logits_to_keep",
}
# The step stands for these, after the prompt.
_METHODS = (
    "_sample",
    "prepare_inputs_for_generation",
    "_update_model_kwargs_for_generation",
)
_OUTPUTS = ("output_scores", "output_logits", "output_attentions", "output_hidden_states")
_KEPT_SHARE = 16  # a cache that takes more than one such part of a GPU is freed after its call
_KEPT_ON_HOST = 2**28


class _DeclinedError(Exception):
    """Why a call takes the loop of transformers. It is raised before anything has changed."""


def _require(holds: Any, reason: str) -> None:
    if not holds:
        raise _DeclinedError(reason)


def _rules_of(
    config: Any, processors: Sequence[Any], criteria: Sequence[Any]
) -> tuple[Rules, list[Any]]:
    """With the criteria that only the host can follow."""
    _require(config.get_generation_mode() in ("greedy_search", "sample"), "another way of decoding")
    _require(
        config.use_cache and not any(getattr(config, name) for name in _OUTPUTS), "more outputs"
    )
    _require(not getattr(config, "is_assistant", False), "it drafts for another model")
    stops: list[int] = []
    others = []
    for each in criteria:
        if _stock_name(each) == "EosTokenCriteria":
            stops += each.eos_token_id.flatten().tolist()
        elif _stock_name(each) != "MaxLengthCriteria":
            _require(not hasattr(each, "eos_token_id"), "stop tokens of its own")
            others.append(each)
    pad = config._pad_token_tensor
    plain = Rules(bool(config.do_sample), tuple(stops), None if pad is None else int(pad))
    rules = plain.with_processors([*processors])
    if rules is None:
        raise _DeclinedError("another logits processor")
    return rules, others


def _mask_of(inputs: dict[str, Any], layers: Sequence[Parts]) -> Tensor | None:
    """Of the tokens that count. The cache drops the others, so no window may reach across one."""
    if (given := inputs.get("attention_mask")) is None or given.all():
        return None
    mask: Tensor = given.bool()
    _require(mask[:, -1].all(), "padding on the right")
    if any(parts.window for parts in layers):
        _require((mask[:, 1:] >= mask[:, :-1]).all(), "padding within a window")
    return mask.to(layers[0].device)


def _check_order(config: Any, layers: Sequence[Parts]) -> None:
    """transformers finds a block's cache by its number, and its mask by its place."""
    kinds = getattr(config, "layer_types", None)
    for place, parts in enumerate(layers):
        _require(parts.attention.layer_idx == place, "its blocks are not numbered in their order")
        if kinds:
            slides = kinds[place] == "sliding_attention"
            window = getattr(config, "sliding_window", None) if slides else None
            _require(parts.window == window, "a block's window is not that of the config")


def _check_attention(config: Any, layers: Sequence[Parts]) -> None:
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

    by_config = {id(each.attention.config): each for each in layers}
    functions = [each.attention_function() for each in by_config.values()]
    functions.append(ALL_MASK_ATTENTION_FUNCTIONS.get(config._attn_implementation))
    _require(
        all(is_stock(each, ("transformers.",)) for each in functions),
        "its attention is not the stock one",
    )
    _require(
        getattr(config, "is_causal", True) and all(each.attention.is_causal for each in layers),
        "its attention is not causal",
    )


def _check_cache(cache: Any, layers: Sequence[Parts]) -> None:
    _require(_stock_name(cache) == "DynamicCache" and not cache.offloading, "another cache")
    for theirs, parts in zip(cache.layers, layers, strict=False):
        _require(_stock_name(theirs) in _LAYERS, "another cache")
        _require(getattr(theirs, "sliding_window", None) in (None, parts.window), "another window")


class FastGenerate:
    """It keeps the last call's step, with its cache and its graph, for a like call."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self._kept: dict[str, tuple[Any, Step]] = {}  # a call takes it out, so threads share none

    def __reduce__(self) -> tuple[Any, ...]:
        return FastGenerate, (self.model,)

    @property
    def __wrapped__(self) -> Any:
        return type(self.model).generate.__get__(self.model)

    @staticmethod
    def suits(module: nn.Module) -> bool:
        kinds = (
            kind for kind in type(module).__mro__ if kind.__module__.startswith("transformers.")
        )
        return "generate" not in vars(module) and any(kind.__name__ in _MODELS for kind in kinds)

    def describe(self) -> str:
        try:
            is_cuda = self.layers()[0].device.type == "cuda"
        except _DeclinedError as error:
            return f"the loop of transformers, since {error}"
        return "one CUDA graph for each token" if is_cuda else "one fused step for each token"

    def decoder(self) -> list[Parts]:
        """Its layers, or none if it takes the loop of transformers."""
        with contextlib.suppress(_DeclinedError):
            return self.layers()
        return []

    def renew(self) -> None:
        self._kept.clear()

    def _others(self) -> list[nn.Module]:
        base = self.model.model
        own = base.embed_tokens, base.rotary_emb, base.norm
        return [self.model, base, *own, *self.model.lm_head.modules()]

    def layers(self) -> list[Parts]:
        model, base = self.model, self.model.model
        blocks = base.layers[: model.config.num_hidden_layers]
        forwards = [vars(block).get("forward") for block in blocks]
        layers = [
            parts for each in forwards if isinstance(each, FusedBlock) and (parts := each.parts())
        ]
        _require(len(layers) == len(blocks) > 0, "not all blocks are fused")
        for module in self._others():
            is_plain = is_stock(type(module).forward) and "forward" not in vars(module)
            _require(is_plain, f"its {type(module).__name__} has a forward of its own")
        _require(
            not is_watched() and not any(map(has_hooks, [*self._others(), *blocks])), "it has hooks"
        )
        _require(hasattr(model, "_prefill"), "this release of transformers is too old")
        methods = (self.__wrapped__, *(getattr(model, name, None) for name in _METHODS))
        _require(
            all(is_stock(getattr(each, "__func__", None)) for each in methods),
            "it generates in a way of its own",
        )
        _check_order(model.config, layers)
        _require(
            base.rotary_emb.rope_type not in ("dynamic", "longrope"),
            "its RoPE changes with the length",
        )
        first = layers[0]
        _require(
            2 * base.rotary_emb.inv_freq.shape[0] == first.head_size,
            "its RoPE is not for whole heads",
        )
        forms = {(each.device, each.dtype, each.key_heads, each.head_size) for each in layers}
        _require(len(forms) == 1, "its blocks differ in their devices, types or heads")
        _require(
            type(base.norm) is type(first.norms[0])
            and not isinstance(base.norm, nn.LayerNorm)
            and base.norm.weight is not None
            and epsilon_of(base.norm) > 0,
            "its last norm is not the RMSNorm of its blocks",
        )
        form = first.device, first.dtype, first.qkv.inputs
        for weight in (getattr(base.embed_tokens, "weight", None), base.norm.weight):
            _require(
                weight is not None and (weight.device, weight.dtype, weight.shape[-1]) == form,
                "its ends differ from its blocks",
            )
        _check_attention(model.config, layers)
        _require(not any(each.drops_out() for each in layers), "it has dropout, and is in training")
        return layers

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        plain = self.__wrapped__
        given = inspect.signature(plain).bind(*arguments, **options).arguments
        given |= given.pop("kwargs", {})
        if given.get("tokenizer") is not None and given.get("stop_strings"):
            from transformers import StoppingCriteriaList, StopStringCriteria

            strings = StopStringCriteria(given.pop("tokenizer"), given["stop_strings"])
            criteria = StoppingCriteriaList([*(given.get("stopping_criteria") or ()), strings])
            given |= {"stop_strings": None, "stopping_criteria": criteria}
        streamer = given.pop("streamer", None)
        has_cache = any(given.get(name) is not None for name in CACHE_NAMES)

        def decode(model: Any, input_ids: Tensor, **prepared: Any) -> Any:
            return self._decode(layers, input_ids, streamer, has_cache, **prepared)

        with contextlib.suppress(_DeclinedError):
            _require(
                all(given.get(name) is None or given[name] is False for name in _OWN_LOOP),
                "more arguments",
            )
            with torch.no_grad():
                layers = self.layers()
            _require(not torch.is_autocast_enabled(layers[0].device.type), "autocast")
            _require(not _graphs.is_traced(torch.empty(0)), "a tracer")
            return plain(**given | {"custom_generate": decode})
        return plain(*arguments, **options)

    def _decode(
        self,
        layers: list[Parts],
        prompt: Tensor,
        streamer: Any,
        has_cache: bool,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **inputs: Any,
    ) -> Any:
        rules, criteria = _rules_of(generation_config, logits_processor, stopping_criteria)
        name = next((name for name in CACHE_NAMES if name in inputs), "")
        cache, keeps_cache = (
            inputs.get(name),
            has_cache or generation_config.return_dict_in_generate,
        )
        _require(inputs.keys() <= _INPUTS and cache is not None, "more inputs")
        assert cache is not None
        _check_cache(cache, layers)
        ignored = torch.as_tensor(0 if rules.ignored is None else rules.ignored)
        _require(ignored.max() <= prompt.shape[1], "a penalty that spares new tokens")
        # The host would stop such a sequence too late for its keys to be those of padding.
        _require(not (criteria and keeps_cache and len(prompt) > 1), "a cache after uneven stops")
        mask = _mask_of(inputs, layers)
        lengths = [
            each.max_length
            for each in stopping_criteria
            if _stock_name(each) == "MaxLengthCriteria"
        ]
        _require(lengths, "no limit")
        count = max(1, min(lengths) - prompt.shape[1])

        if streamer is not None:
            streamer.put(prompt.cpu())
        is_plain = (
            not keeps_cache
            and mask is None
            and inputs.get("inputs_embeds") is None
            and generation_config.prefill_chunk_size is None
            and 0 < prompt.shape[1] <= min(parts.window or math.inf for parts in layers)
        )
        if is_plain:
            logits, past = prefill(self.model, layers, prompt)
        else:
            logits = self.model._prefill(prompt, generation_config, inputs).logits[:, -1]
            past = cache
        device = layers[0].device
        with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
            cached = length_of(past)
            key = self._key(layers, rules, logits, capacity_for(cached + 1, cached + count))
            step = self._step_for(key, layers, rules, logits)
            before, chooser = step.cache.read(past, mask), step.chooser
            del past
            for each in () if keeps_cache else cache.layers:
                each.keys = each.values = None
            chooser.start(prompt)
            chooser.choose(logits)
            loop = Loop(
                step, lambda capacity: self._new_step(layers, chooser, capacity), cached, count
            )
            del step
            sequences = loop.run(prompt, criteria, streamer)
            if keeps_cache and (added := sequences.shape[1] - prompt.shape[1] - 1):
                loop.step.cache.append_to(cache, before, added)
            if rules.samples and chooser.is_spoilt.any():
                raise Error("the logits hold a NaN or an infinity, so no token can be sampled")
            self._keep(key, loop.step)
        if streamer is not None:
            streamer.end()
        if not generation_config.return_dict_in_generate:
            return sequences
        from transformers.generation import GenerateDecoderOnlyOutput

        return GenerateDecoderOnlyOutput(sequences=sequences, **{name: cache})

    def _key(
        self, layers: list[Parts], rules: Rules, logits: Tensor, capacity: int
    ) -> tuple[Any, ...]:
        """All that a graph depends on, and last, the least capacity."""
        numbers = [
            (each, each.attention.scaling, each.window, *map(epsilon_of, each.norms))
            for each in layers
        ]
        modes = (
            torch.is_inference_mode_enabled(),
            _settings.current,
            epsilon_of(self.model.model.norm),
        )
        stream = torch.cuda.current_stream() if logits.is_cuda else None
        return (
            numbers,
            [*map(state_of, self._others())],
            modes,
            stream,
            rules,
            logits.shape,
            capacity,
        )

    def _step_for(
        self, key: tuple[Any, ...], layers: list[Parts], rules: Rules, logits: Tensor
    ) -> Step:
        held, step = self._kept.pop("step", ((), None))
        if (
            step is not None
            and held[:-1] == key[:-1]
            and key[-1] <= step.cache.capacity <= 4 * key[-1]
        ):
            step.chooser.rules = rules
            step.start()
            return step
        del step
        return self._new_step(layers, Chooser(rules, logits), key[-1])

    def _new_step(self, layers: list[Parts], chooser: Chooser, capacity: int) -> Step:
        step = Step(self.model, layers, chooser, capacity)
        step.start()
        return step

    def _keep(self, key: tuple[Any, ...], step: Step) -> None:
        values, limit = step.cache.values, _KEPT_ON_HOST
        if values.is_cuda:
            limit = torch.cuda.get_device_properties(values.device).total_memory // _KEPT_SHARE
            torch.cuda.current_stream().synchronize()  # steps that were queued ahead
        if values.nbytes <= limit:
            self._kept["step"] = key, step
