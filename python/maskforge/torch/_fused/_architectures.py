"""Where the blocks of Hugging Face's models keep their parts."""

import dataclasses
import inspect
from typing import Any

from torch import nn


@dataclasses.dataclass(frozen=True)
class Architecture:
    """Paths from a block to its modules, with spaces between several."""

    attention: str
    qkv: str
    out: str
    up: str  # a gate first, if there is one
    activation: str
    down: str
    norms: str
    head_size: str  # an attribute of the attention
    norms_after: bool = False  # they follow the residuals
    decodes: bool = False  # it has RoPE and a cache
    head_norms: str = ""
    window: str = ""  # the path from the attention to its sliding window


_LLAMA = Architecture(
    attention="self_attn",
    qkv="self_attn.q_proj self_attn.k_proj self_attn.v_proj",
    out="self_attn.o_proj",
    up="mlp.gate_proj mlp.up_proj",
    activation="mlp.act_fn",
    down="mlp.down_proj",
    norms="input_layernorm post_attention_layernorm",
    head_size="head_dim",
    decodes=True,
)
_QWEN2 = dataclasses.replace(_LLAMA, window="sliding_window")

_BY_CLASS = {
    "LlamaDecoderLayer": _LLAMA,
    "MistralDecoderLayer": dataclasses.replace(_LLAMA, window="config.sliding_window"),
    "Qwen2DecoderLayer": _QWEN2,
    "Qwen3DecoderLayer": dataclasses.replace(
        _QWEN2, head_norms="self_attn.q_norm self_attn.k_norm"
    ),
    "BertLayer": Architecture(
        attention="attention.self",
        qkv="attention.self.query attention.self.key attention.self.value",
        out="attention.output.dense",
        up="intermediate.dense",
        activation="intermediate.intermediate_act_fn",
        down="output.dense",
        norms="attention.output.LayerNorm output.LayerNorm",
        head_size="attention_head_size",
        norms_after=True,
    ),
    "TransformerBlock": Architecture(  # DistilBERT's
        attention="attention",
        qkv="attention.q_lin attention.k_lin attention.v_lin",
        out="attention.out_lin",
        up="ffn.lin1",
        activation="ffn.activation",
        down="ffn.lin2",
        norms="sa_layer_norm output_layer_norm",
        head_size="attention_head_size",
        norms_after=True,
    ),
    "ViTLayer": Architecture(
        attention="attention",
        qkv="attention.q_proj attention.k_proj attention.v_proj",
        out="attention.o_proj",
        up="mlp.fc1",
        activation="mlp.activation_fn",
        down="mlp.fc2",
        norms="layernorm_before layernorm_after",
        head_size="head_dim",
    ),
}
_LIBRARIES = ("transformers.", "kernels.", "torch.", "maskforge.")
KNOWN = "Llama, Mistral, Qwen2, Qwen3, BERT, DistilBERT and ViT"


def architecture_of(module: nn.Module) -> Architecture | None:
    """Also of a subclass, which is then refused by name."""
    names = (
        kind.__name__
        for kind in type(module).__mro__
        if kind.__module__.startswith("transformers.")
    )
    return next((_BY_CLASS[name] for name in names if name in _BY_CLASS), None)


def is_stock(function: Any, packages: tuple[str, ...] = _LIBRARIES) -> bool:
    """Whether it and all that it wraps are their libraries' own."""
    while inspect.isfunction(function) and function.__globals__["__name__"].startswith(packages):
        if (function := getattr(function, "__wrapped__", None)) is None:
            return True
    return False


def has_hooks(module: nn.Module) -> bool:
    """Other than those by which transformers records outputs, which stay once they were needed."""
    return bool(module._forward_pre_hooks) or (
        bool(module._forward_hooks)
        and not all(is_stock(hook, ("transformers.",)) for hook in module._forward_hooks.values())
    )
