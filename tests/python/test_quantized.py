"""Quantized layers against products with their dequantized values."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch.nn.functional import linear, relu

import maskforge
import maskforge.torch as mft
from maskforge import InputError, patterns
from support import RAGGED, assert_near, elements, on_each_device

MASK = patterns.uniform((200, 320), 64, 0.6)


def dense_of(layer, dtype="f32"):
    return torch.tensor(layer.matrix.dequantize(dtype).toarray()).double()


@on_each_device
@pytest.mark.parametrize(("kind", "zero_points", "bits"), [("int4", True, 4), ("int8", False, 8)])
def test_integer_layers(device, kind, zero_points, bits):
    weight, bias = torch.randn(200, 320).bfloat16(), torch.randn(200).bfloat16()
    layer = mft.QuantizedLinear.from_dense(
        weight, MASK, bias, "relu", quantization=kind, group=32, zero_points=zero_points
    ).to(device)
    stored, values = weight * elements(MASK), dense_of(layer, "bf16")
    assert 0 < (values - stored).norm() < 2 * 2**-bits * stored.norm()
    for shape in ((1,), (3, 41), (0,)):
        x = torch.randn(*shape, 320).bfloat16()
        wanted = relu(linear(x.double(), values, bias.double()))
        assert_near(layer(x.to(device)).cpu(), wanted, torch.bfloat16)


@on_each_device
@pytest.mark.parametrize("exponents", [(-118, 2), (-118, 3), (-119, 2), (-133, 124)])
def test_int4_weights_are_exact_at_any_scale(device, exponents):
    random = np.random.default_rng(0)
    codes = random.integers(0, 16, (256, 128))
    scales = random.choice([-1, 1], (256, 4)) * (1 + random.integers(0, 128, (256, 4)) / 128)
    scales *= 2.0 ** random.choice([*exponents, -7], (256, 4))
    mask = patterns.uniform((256, 128), 64, 1)
    matrix = maskforge.QuantizedMatrix(mask, "int4", codes, scales, group=32, dtype="bf16")
    layer = mft.QuantizedLinear(matrix, device=device, dtype=torch.bfloat16)
    weights = torch.tensor(codes - 8) * torch.tensor(scales).bfloat16().repeat_interleave(32, 1)
    # Each token picks a column, and brings it to where no sum is subnormal.
    factor = 2.0**20 if exponents[1] < 100 else 1
    x = factor * torch.eye(128, dtype=torch.bfloat16, device=device)
    y = torch.cat([layer(few) for few in x.split(8)]).cpu()
    is_normal = (factor * weights.T).abs() >= 2.0**-126
    assert torch.equal(y[is_normal], factor * weights.T[is_normal])


@on_each_device
def test_fp8_layers_chain_in_fp8(device):
    if device == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("the GPU has no FP8")
    dtype, error = (torch.float32, 1e-6) if device == "cpu" else (torch.bfloat16, 5e-3)
    weight = torch.randn(200, 320, dtype=dtype, device=device)
    first = mft.QuantizedLinear.from_dense(weight, MASK, quantization="fp8", fp8_output=True)
    second = mft.QuantizedLinear.from_dense(
        weight.T, patterns.uniform((320, 200), 64, 0.6), weight[0], quantization="fp8"
    )
    for batch in (1, 131):  # the second is above the tuning point
        x = torch.randn(batch, 320, dtype=dtype, device=device) * torch.logspace(-2, 1, 320).to(
            weight
        )
        hidden = first(x)
        assert hidden.codes.dtype == torch.float8_e4m3fn and hidden.scales.shape == (2, batch)
        inputs = mft.dequantize_activations(mft.quantize_activations(x)).cpu().double()
        exact, got = inputs @ dense_of(first).T, mft.dequantize_activations(hidden).cpu().double()
        assert ((got - exact).abs() <= exact.abs() / 16 + (error + 1e-5) * exact.abs().max()).all()
        wanted = linear(got, dense_of(second), weight[0].cpu().double())
        assert (second(hidden).cpu() - wanted).norm() <= error * wanted.norm()


def test_both_quantizers_of_activations_agree():
    x = torch.randn(2, 7, 300) * torch.logspace(-6, 6, 300)
    x[0, 0, :128] = 0
    ours, theirs = maskforge.quantize_activations(x.numpy()), mft.quantize_activations(x)
    assert np.array_equal(ours.codes, theirs.codes.view(torch.uint8))
    assert np.array_equal(ours.scales, theirs.scales) and ours.scales[0, 0] == 1
    assert np.array_equal(
        maskforge.dequantize_activations(theirs), mft.dequantize_activations(theirs)
    )


@pytest.mark.parametrize("kind", ["int4", "fp8"])
def test_a_checkpoints_codes_and_scales(kind):
    random = np.random.default_rng(0)
    codes, x = random.integers(0, 16, (22, 27)), random.normal(size=(5, 27)).astype(np.float32)
    if kind == "int4":
        scales, zeros = random.uniform(1, 2, (22, 2)), random.integers(0, 16, (22, 2))
        matrix = maskforge.QuantizedMatrix(RAGGED, kind, codes, scales, zeros, group=16)
        dense = (codes - zeros.repeat(16, 1)[:, :27]) * scales.repeat(16, 1)[:, :27]
        operand = x
    else:
        codes, scales = (
            torch.randn(22, 27).to(torch.float8_e4m3fn),
            random.uniform(1, 2, RAGGED.grid),
        )
        matrix = maskforge.QuantizedMatrix(RAGGED, kind, codes, scales)
        dense = codes.double().numpy() * scales.repeat(4, 0).repeat(8, 1)[:22, :27]
        operand = maskforge.quantize_activations(x)
        x = maskforge.dequantize_activations(operand)
    dense *= elements(RAGGED).numpy()
    np.testing.assert_allclose(matrix.dequantize().toarray(), dense, rtol=1e-6)
    residual = x[:, :22].copy()
    for each in (matrix, pickle.loads(pickle.dumps(matrix))):
        got = each.linear(operand, residual=residual)
        np.testing.assert_allclose(got, x @ dense.T + residual, atol=1e-4)
    if kind == "fp8":
        got = maskforge.dequantize_activations(matrix.linear(operand, fp8_output=True))
        np.testing.assert_allclose(got, x @ dense.T, rtol=1 / 16, atol=1e-3)


def test_a_quantized_layer_is_saved_copied_and_compiled(tmp_path):
    def make(kind, **options):
        return mft.QuantizedLinear.from_dense(
            torch.randn(22, 27),
            RAGGED,
            torch.randn(22),
            quantization=kind,
            fp8_output=kind == "fp8",
            **options,
        )

    x = torch.randn(4, 27)
    layer, other = make("int4"), make("int4")
    assert not torch.equal(other(x), layer(x))
    mft.save(layer, tmp_path / "layer.safetensors")
    mft.load(other, tmp_path / "layer.safetensors")
    for twin in (
        other,
        copy.deepcopy(layer),
        torch.compile(layer, backend="aot_eager", fullgraph=True),
    ):
        assert torch.equal(twin(x), layer(x))
    assert np.array_equal(other.half().matrix.scales, layer.matrix.scales)
    with pytest.raises(RuntimeError, match="another quantization"):
        make("int8").load_state_dict(layer.state_dict())
    with pytest.raises(RuntimeError, match="zero points"):
        other.load_state_dict(make("int4", zero_points=True).state_dict(), strict=False)
    with pytest.raises(RuntimeError, match="weight_scales beside it"):
        other.load_state_dict({"weight_codes": layer.weight_codes}, strict=False)
    with torch.device("meta"):
        assert all(each.is_cpu for each in layer.state_dict().values())
    fp8 = make("fp8")
    compiled = torch.compile(fp8, backend="aot_eager", fullgraph=True)
    assert torch.equal(*(mft.dequantize_activations(run(x)) for run in (fp8, compiled)))
    with pytest.raises(maskforge.Error, match="has no gradient"):
        fp8(x.requires_grad_()).scales.sum().backward()


def test_bad_quantization_is_refused():
    matrix = maskforge.matrix(np.ones((22, 27)), mask=RAGGED)
    codes, scales = np.full((22, 27), 16), np.ones((22, 1))
    for message, action in {
        "unknown quantization": lambda: maskforge.quantize(matrix, "int3"),
        "multiple of 8": lambda: maskforge.quantize(matrix, "int4", group=12),
        "not to fp8": lambda: maskforge.quantize(matrix, "fp8", zero_points=True),
        "not finite": lambda: maskforge.quantize_activations(np.array([np.inf])),
        "takes Fp8": lambda: maskforge.quantize(matrix, "fp8").linear(np.ones(27)),
        "not f64": lambda: maskforge.quantize(matrix, "int8").linear(np.ones(27)),
        r"need \(22, 1\)": lambda: maskforge.QuantizedMatrix(RAGGED, "int8", codes, scales.T),
        "0 to 15": lambda: maskforge.QuantizedMatrix(RAGGED, "int4", codes, scales).dequantize(),
    }.items():
        with pytest.raises(InputError, match=message):
            action()


@pytest.mark.parametrize("kind", ["int4", "int8"])
@pytest.mark.parametrize("zero_points", [False, True])
def test_the_largest_weights_stay_finite(kind, zero_points):
    weights = np.zeros((3, 8), np.float16)
    weights[:, :2] = [65504, -65504], [65504, 1], [-65504, 9000]
    matrix = maskforge.matrix(weights, block=(3, 8))
    codes = maskforge.quantize(matrix, kind, group=8, zero_points=zero_points)
    errors = np.abs(codes.dequantize().toarray().astype(np.float64) - weights)
    assert (errors <= codes.scales).all()
