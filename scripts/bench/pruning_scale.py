"""Time and memory of pruning two layers of Llama-3-8B's shapes on a GPU; see docs/pruning.md.

The weights and tokens are random. Their number is what `python -m maskforge.prune` would take.
"""

import argparse
import contextlib
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import transformers

import maskforge.torch as mft
from maskforge.torch._calibration._channels import Channels
from maskforge.torch._calibration._layerwise import Layerwise
from maskforge.torch._calibration._one_shot import OneShot
from maskforge.torch._calibration._text import calibration_tokens, calls_of
from maskforge.torch._models import _sparsify

LAYERS, ALL_LAYERS, WINDOW, HELD_OUT_TOKENS = 2, 32, 256, 8192
SIZES = {"hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256}
STAGES = {
    "survey": (OneShot, "_prepare"),
    "permutations": (Channels, "choose_orders"),
    "fits": (Layerwise, "fit"),
    "quality": (OneShot, "_quality"),
    "conversion": (_sparsify, "_convert_and_report"),
}


def _model(device: str, shrink: int) -> Any:
    """Its channels differ in scale, so block rows differ in length, as a trained model's do."""
    sizes: Any = {name: size // shrink for name, size in SIZES.items()}
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=LAYERS, num_attention_heads=32, num_key_value_heads=8
    )
    with torch.device(device), torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        for weight in (each for each in model.model.layers.parameters() if each.ndim == 2):
            rows, cols = (torch.randn(side).mul(0.3).exp() for side in weight.shape)
            weight.mul_(rows[:, None]).mul_(cols)
    return model


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


@contextlib.contextmanager
def _measured(name: str, peaks: dict[str, float]) -> Iterator[None]:
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
    began = _now()
    yield
    peaks[name] = torch.cuda.max_memory_allocated() / 1e9 if torch.cuda.is_initialized() else 0
    print(f"{name}: {_now() - began:.1f} s, peak {peaks[name]:.1f} GB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="checks the script on the CPU")
    is_tiny = parser.parse_args().tiny
    torch.manual_seed(0)
    model = _model("cpu", 32) if is_tiny else _model("cuda", 1)
    tokens = (1024, 512) if is_tiny else (calibration_tokens(model), HELD_OUT_TOKENS)
    calls, held_out = (
        calls_of(torch.randint(model.config.vocab_size, (count // WINDOW, WINDOW)))
        for count in tokens
    )
    weights, layer = (
        sum(each.nbytes for each in own.parameters()) / 1e9
        for own in (model, model.model.layers[0])
    )
    device = "cpu" if is_tiny else torch.cuda.get_device_name()
    print(f"{device}; torch {torch.__version__}; {tokens[0]} tokens", flush=True)

    peaks: dict[str, float] = {}
    with contextlib.ExitStack() as stack:
        for name, (owner, key) in STAGES.items():
            timed = _measured(name, peaks)(getattr(owner, key))
            stack.enter_context(mock.patch.object(owner, key, timed))
        began = _now()
        report = mft.sparsify(model, 32, 0.5, calibration=calls, held_out=held_out)
        seconds = _now() - began

    # The embeddings' and the head's share is counted for every two layers, which overstates it.
    # Only the survey's backward passes hold something for each layer.
    times = ALL_LAYERS / LAYERS
    work = max(times * (peaks["survey"] - weights), max(peaks.values()) - weights, 0)
    memory = weights + (ALL_LAYERS - LAYERS) * layer + work
    print(f"{LAYERS} layers: {seconds:.1f} s, peak {max(peaks.values()):.1f} GB")
    print(f"{ALL_LAYERS} layers: {times * seconds / 60:.1f} min, {memory:.1f} GB", flush=True)
    print(report.quality, *report.notes, sep="\n", flush=True)


if __name__ == "__main__":
    main()
