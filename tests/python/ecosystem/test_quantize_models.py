"""`mft.quantize`, its checkpoints, and those of other tools."""

import copy
import json

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import maskforge
import maskforge.torch as mft
from maskforge import InputError, QuantizedMatrix, patterns
from support import RAGGED, dense_twin, mlp, on_each_device

MASK = patterns.uniform((32, 32), 16, 0.5)


@on_each_device
@pytest.mark.parametrize(("kind", "error"), [("int4", 0.2), ("int8", 0.02), ("fp8", 0.1)])
def test_sparse_and_dense_layers_are_quantized_saved_and_loaded(tmp_path, kind, error, device):
    model, x = mlp(32, 32, 32).to(device), torch.randn(5, 32, device=device)
    mft.sparsify(model, masks={"0": MASK})
    wanted = model(x).detach()
    report = mft.quantize(model, kind)
    assert report.converted["0"] == MASK and report.converted["2"].density == 1
    assert 0 < (model(x) - wanted).norm() < error * wanted.norm()

    mft.save(model, file := tmp_path / "m.safetensors")
    codes = safetensors.torch.load_file(file)["0.weight_codes"]
    assert codes.nbytes == MASK.blocks * 16 * 16 // (2 if kind == "int4" else 1)
    sparse, other = mlp(32, 32, 32), mlp(32, 32, 32)
    mft.sparsify(sparse, 16, 0.25)
    mft.quantize(other, "int8", zero_points=True)
    with torch.device("meta"):
        empty = mlp(32, 32, 32)
    for each in (mlp(32, 32, 32), sparse, other, empty):
        mft.load(each, file)
        assert torch.equal(each.to(device)(x), model(x))
    np.testing.assert_array_equal(
        maskforge.matrix(f"{file}:0.weight").toarray(), model[0].to_dense().cpu()
    )


@on_each_device
@pytest.mark.parametrize(
    "options",
    [
        {"quantization": "int4", "group": 8, "zero_points": True, "activation": "gelu"},
        {"quantization": "int8"},
    ],
)
def test_gradients_reach_the_input(options, device):
    weight, bias = torch.randn(22, 27, device=device), torch.randn(22)
    layer = mft.QuantizedLinear.from_dense(weight, RAGGED, bias, **options)
    dense = torch.tensor(layer.matrix.dequantize().toarray(), device=device)
    assert torch.equal(layer.to_dense(), dense)
    x, dy = (
        torch.randn(2, 3, 27, device=device, requires_grad=True),
        torch.randn(2, 3, 22, device=device),
    )
    y = nn.functional.linear(x, dense, layer.bias)
    wanted = torch.autograd.grad(nn.functional.gelu(y) if "activation" in options else y, x, dy)
    for run in (
        layer,
        torch.compile(layer, backend="aot_eager", fullgraph=torch.__version__ >= "2.11"),
    ):
        torch.testing.assert_close(torch.autograd.grad(run(x), x, dy), wanted)


@on_each_device
def test_experts_are_quantized_saved_and_loaded(tmp_path, device):
    def new_moe(**masks):
        return mft.MoE(32, 32, 2, 1, bias=True, device=device, **masks)

    model, x = new_moe(down_masks=[MASK] * 2), torch.randn(9, 32, device=device, requires_grad=True)
    before = copy.deepcopy(model)
    report = mft.quantize(model, "int8")
    assert [*report.converted] == ["gate_up", "down"] and "router" in report.skipped["router"]
    for name in report.converted:
        former, weights = getattr(before, name), getattr(model, name).to_dense()
        assert (weights - former.to_dense()).abs().max() < weights.abs().max() / 127
        former.copy_dense(weights)
    torch.testing.assert_close(
        *((y := each(x), torch.autograd.grad(y.sum(), x)) for each in (model, before))
    )
    for saved in (before, model):
        mft.save(saved, tmp_path / "m.safetensors")
        mft.load(loaded := new_moe(), tmp_path / "m.safetensors")
        assert torch.equal(loaded(x), saved(x))


class Sampler(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.normed = mlp(32, 32, 32), nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32))

    def forward(self, x):
        x = self.body(x.to(next(self.body.parameters()).dtype))
        return self.normed(x.to(next(self.normed.parameters()).device))


def test_a_module_keeps_a_parameter_if_its_first_is_read():
    model, x = Sampler(), torch.randn(3, 32)
    report = mft.quantize(model, "int8")
    assert report.skipped == {"body.0": "Sampler reads its parameter's type or device"}
    torch.testing.assert_close(model(x), dense_twin(model)(x))


def test_bad_input_changes_nothing():
    model = mlp(32, 32, 32)
    model[2].weight.data[0, 0] = torch.inf
    for arguments, message in ((["int3"], "unknown quantization"), (["int4"], "2 has weights")):
        with pytest.raises(InputError, match=message):
            mft.quantize(model, *arguments)
    assert type(model[0]) is nn.Linear


def test_the_command_tunes_each_kind_of_layer_as_pytorch_requests_it(tmp_path, command):
    odd = patterns.uniform((6, 15), (4, 3), 0.5)
    layers = {
        "gated": mft.GatedLinear(RAGGED, RAGGED, "gelu", bias=True),
        "experts": mft.GroupedLinear([RAGGED] * 2, [RAGGED] * 2, "relu"),
        "int4": mft.QuantizedLinear.from_dense(
            torch.randn(6, 15),
            odd,
            torch.randn(6),
            "silu",
            quantization="int4",
            group=8,
            zero_points=True,
        ),
    }
    mft.save(model := nn.ModuleDict(layers), file := tmp_path / "m.safetensors")
    np.testing.assert_array_equal(
        maskforge.matrix(f"{file}:int4.weight").toarray(), model.int4.to_dense()
    )
    database = tmp_path / "k.db"
    command(
        "tune",
        file,
        "--db",
        database,
        "--device",
        "cpu",
        "--batch",
        32,
        "--effort",
        "quick",
        "--budget",
        1,
    )
    maskforge.configure(database=database, on_miss="fail")
    mft.freeze(model)
    with torch.no_grad():
        model.gated(x := torch.randn(3, 27))
        model.experts(x, torch.tensor([1, 3], dtype=torch.int32))
        model.int4(x[:, :15])
    assert all([kernel.origin for kernel in each.kernels] == ["tuned"] for each in layers.values())


@pytest.mark.parametrize(
    ("key", "change"),
    [
        ("codes", lambda each: each[:, :, 1:]),
        ("scales", lambda each: each[1:]),
        ("scales", None),
        ("format", None),
        ("format", lambda each: each + 9),
    ],
)
def test_a_damaged_layer_is_refused_by_both_readers(tmp_path, key, change):
    mft.quantize(model := mlp(32, 32), "int4")
    state, file = model.state_dict(), tmp_path / "m.safetensors"
    tensor = state.pop(f"0.weight_{key}")
    if change:
        state[f"0.weight_{key}"] = change(tensor).clone()
    safetensors.torch.save_file(state, file)
    for read in (lambda: maskforge.matrix(f"{file}:0.weight"), lambda: mft.load(mlp(32, 32), file)):
        with pytest.raises(InputError):
            read()


def compressed(format, inputs=None, **weights):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"all": group}}


def words(signed, bits):
    fields = (signed + 2 ** (bits - 1)).unflatten(1, (-1, 32 // bits))
    return (fields << torch.arange(0, 32, bits)).sum(-1).to(torch.int32).contiguous()


def integer_checkpoint(bits, symmetric, group):
    low, groups = -(2 ** (bits - 1)), 32 // (group or 32)
    codes, scales = torch.randint(low, -low, (24, 32)), 2.0 ** torch.randint(-6, 0, (24, groups))
    zeros = torch.randint(low, -low, scales.shape) * (not symmetric)
    tensors = {"packed": words(codes, bits), "scale": scales, "shape": torch.tensor([24, 32])}
    if not symmetric:
        tensors["zero_point"] = words(zeros.T, bits).T.contiguous()
    strategy = "group" if group else "channel"
    config = compressed(
        "pack-quantized",
        type="int",
        num_bits=bits,
        symmetric=symmetric,
        strategy=strategy,
        group_size=group,
    )
    weights = (codes.unflatten(1, (groups, -1)) - zeros[..., None]) * scales[..., None]
    return {f"0.weight_{key}": each for key, each in tensors.items()}, config, weights.flatten(1)


def fp8_checkpoint(name, config):
    codes, scales = torch.randn(24, 32).to(torch.float8_e4m3fn), torch.rand(2, 2)
    weights = codes.float() * torch.kron(scales, torch.ones(16, 16))[:24]
    return {"0.weight": codes, f"0.{name}": scales}, config, weights


DEEPSEEK = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 16]}
FP8 = {"type": "float", "num_bits": 8, "strategy": "block", "block_structure": [16, 16]}


@pytest.mark.parametrize(
    "make",
    [
        lambda: integer_checkpoint(4, True, 16),
        lambda: integer_checkpoint(4, False, 8),
        lambda: integer_checkpoint(8, False, None),
        lambda: fp8_checkpoint("weight_scale_inv", DEEPSEEK),
        lambda: fp8_checkpoint("weight_scale", compressed("float-quantized", **FP8)),
    ],
)
def test_other_tools_checkpoints_load(tmp_path, make):
    tensors, config, weights = make()
    for block in (None, 8):
        made = QuantizedMatrix.from_checkpoint(tensors, "0", config, block)
        np.testing.assert_array_equal(made.dequantize().toarray(), weights)
    safetensors.torch.save_file(
        tensors | {"0.bias": torch.zeros(24)}, tmp_path / "model.safetensors"
    )
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": config}))
    mft.load(model := mlp(32, 24, bias=False), tmp_path)
    assert torch.equal(dense_twin(model)[0].weight, weights)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (DEEPSEEK | {"activation_scheme": "static"}, "'static'"),
        (DEEPSEEK | {"weight_block_size": [8, 8]}, "do not fit"),
        (DEEPSEEK, "would lie across"),
        (compressed("float-quantized", **FP8 | {"strategy": "channel"}), "not each channel"),
        (compressed("float-quantized", {"dynamic": False}, **FP8), "only dynamic FP8"),
        (compressed("nvfp4-pack-quantized", type="float", num_bits=4), "'nvfp4-pack-quantized'"),
        (compressed("float-quantized", **FP8) | {"transform_config": {"a": 1}}, "transform_config"),
    ],
)
def test_other_formats_are_refused_by_name(config, message):
    tensors, _, _ = fp8_checkpoint("weight_scale", config)
    with pytest.raises(InputError, match=message):
        QuantizedMatrix.from_checkpoint(tensors, "0", config, 12)
