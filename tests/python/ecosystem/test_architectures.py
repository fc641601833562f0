"""Hugging Face's architectures, from `sparsify` to `from_pretrained` in a new process."""

import copy
import subprocess
import sys

import pytest
import torch

import maskforge.torch as mft
from support import dense_twin, elements, needs_gpu

pytest.importorskip("transformers", "5.17")
import architectures  # noqa: E402
from architectures import ARCHITECTURES, BLOCK, new_model, output  # noqa: E402


def matrix_of(model, name):
    """Where the dense model has a layer's weight: the parameter, and how to see it as a matrix."""
    path, _, own = name.rpartition(".")
    parent = model.get_submodule(path)
    if isinstance(parent, torch.nn.MultiheadAttention) and own != "out_proj":
        return parent.in_proj_weight, lambda each: each.chunk(3)["qkv".index(own[0])]
    if hasattr(parent, "gate_up_proj") and own in ("up", "down"):
        weight = parent.gate_up_proj if own == "up" else parent.down_proj
        return weight, lambda each: each.mT if getattr(parent, "is_transposed", True) else each
    layer = getattr(parent, own)
    return layer.weight, lambda each: each.T if type(layer).__name__ == "Conv1D" else each


def sparse_and_masked(name):
    model = new_model(name)
    masked = copy.deepcopy(model)
    report = mft.sparsify(model, BLOCK, 0.5)
    for layer, mask in report.converted.items():
        weight, view = matrix_of(masked, layer)
        view(weight.data).mul_(elements(mask).view(view(weight).shape))
    return model, masked, report


def assert_same_outputs_and_gradients(model, masked, report):
    got, wanted = output(model), output(masked)
    torch.testing.assert_close(got, wanted)
    for each in (got, wanted):
        each.square().sum().backward()
    # A model that holds its gradients as its weights shows them as matrices.
    with torch.no_grad():
        for each in model.parameters():
            each.copy_(each.grad) if each.grad is not None else each.zero_()
    got = dict(dense_twin(model).named_parameters())
    for layer, mask in report.converted.items():
        weight, view = matrix_of(masked, layer)
        view(weight.grad).mul_(elements(mask, weight.device).view(view(weight).shape))
    gradients = {key: x.grad for key, x in masked.named_parameters() if x.grad is not None}
    scale = max(float(each.abs().max()) for each in gradients.values())
    for key, gradient in gradients.items():
        torch.testing.assert_close(got[key].detach(), gradient, rtol=1e-4, atol=1e-6 * scale)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_it_is_converted_and_computes_as_the_masked_model(name):
    model, masked, report = sparse_and_masked(name)
    converted = sum(mask.shape[0] * mask.shape[1] for mask in report.converted.values())
    outside = ("embed", "head.weight", "decoder.weight", "conv", "shared.", "wte", "wpe", "token")
    matrices = sum(
        each.numel()
        for key, each in masked.named_parameters()
        if each.dim() > 1 and not any(word in key for word in (*outside, "A_log", "bias"))
    )
    assert converted >= 0.9 * matrices, report
    assert_same_outputs_and_gradients(model, masked, report)


def test_each_loads_in_a_new_process(tmp_path):
    wanted = {}
    for name in ARCHITECTURES:
        model = new_model(name)
        mft.sparsify(model, BLOCK, 0.5)
        model.save_pretrained(tmp_path / name, max_shard_size="20KB")
        wanted[name] = output(model).detach()
    subprocess.run([sys.executable, architectures.__file__, *tmp_path.iterdir()], check=True)
    got = {name: torch.load(tmp_path / name / "output.pt") for name in ARCHITECTURES}
    torch.testing.assert_close(got, wanted)


@needs_gpu
@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss", "mamba", "siglip_vision_model"])
def test_it_matches_and_loads_on_a_gpu(name, tmp_path):
    model, masked, report = sparse_and_masked(name)
    model.save_pretrained(tmp_path)
    loaded = architectures.auto_class(name).from_pretrained(tmp_path, device_map="cuda")
    with torch.backends.cudnn.flags(enabled=False):  # its convolutions round to tf32
        assert_same_outputs_and_gradients(loaded, masked.cuda(), report)
