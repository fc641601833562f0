"""Tiny models of each family that `fuse` knows. They share shapes, and so most of their kernels."""

import copy
import sys

import pytest
import torch

import maskforge.torch as mft

transformers = pytest.importorskip("transformers", "5.17")
VOCABULARY = 96
_SIZES = {
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
_DECODER = _SIZES | {
    "num_key_value_heads": 1,
    "head_dim": 64,
    "vocab_size": VOCABULARY,
    "pad_token_id": 0,
    "eos_token_id": None,
}
DECODERS = {
    "llama": _DECODER,
    "mistral": _DECODER | {"sliding_window": 6},
    "qwen2": _DECODER | {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    "qwen3": _DECODER,
}
ENCODERS = {
    "bert": _SIZES | {"vocab_size": VOCABULARY},
    "distilbert": {
        "dim": 128,
        "hidden_dim": 192,
        "n_layers": 2,
        "n_heads": 2,
        "vocab_size": VOCABULARY,
    },
    "vit": _SIZES | {"image_size": 32, "patch_size": 8},
}


def dense_model(family="llama", device="cpu", **changes):
    """No bias is zero and no norm's weight one, and attention is far from uniform."""
    config = transformers.AutoConfig.for_model(family, **(DECODERS | ENCODERS)[family] | changes)
    kind = transformers.AutoModelForCausalLM if family in DECODERS else transformers.AutoModel
    model = kind.from_config(config).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(1 if "norm.weight" in name.lower() else 0, 0.15)
    return model.to(device)


def prune(model, density=0.6):
    return mft.sparsify(model, block=32, density=density, include="*.[0-9].*")


def fused_and_dense(family="llama", device="cpu", **changes):
    model = dense_model(family, device, **changes)
    prune(model)
    twin = copy.deepcopy(model)
    mft.densify(twin)
    report = mft.fuse(model)
    assert len(report.fused) == 2, report
    return model, twin


def prompts(*lengths, device="cpu"):
    """Padded on the left."""
    mask = torch.arange(max(lengths)).flip(0) < torch.tensor(lengths)[:, None]
    tokens = torch.randint(3, VOCABULARY, mask.shape) * mask
    return {"input_ids": tokens.to(device), "attention_mask": mask.long().to(device)}


def own_code_runs(model, call):
    """How often a block's linear modules were called."""
    calls = []

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_name == "forward":
            calls.append(frame.f_locals.get("self"))

    sys.setprofile(note)
    try:
        call()
    finally:
        sys.setprofile(None)
    inner = {
        each
        for name, each in model.named_modules()
        if hasattr(each, "in_features") and any(map(str.isdigit, name))
    }
    return sum(each in inner for each in calls)
