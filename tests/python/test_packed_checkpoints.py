"""GPTQ and AWQ checkpoints, packed here from known codes."""

import numpy as np
import pytest
import torch

from maskforge import InputError, QuantizedMatrix, patterns

MASK = patterns.uniform((48, 64), 16, 0.5, seed=3)
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}


def words(fields, bits, order=None):
    """Field i of each word gets item `order[i]` of its share of the row."""
    order = order or range(32 // bits)
    shares = fields.reshape(len(fields), -1, len(order)).astype(np.uint32)
    return sum(shares[..., item] << (bits * i) for i, item in enumerate(order)).view(np.int32)


def checkpoint(config):
    """Its tensors, and the weights that they stand for."""
    random, bits = np.random.default_rng(0), config["bits"]
    group = config["group_size"] if config["group_size"] > 0 else 64
    zeros = random.integers(0, 2**bits, (48, 64 // group))
    zeros[0] = 0
    scales = 2.0 ** random.integers(-6, 0, zeros.shape)
    stored = np.kron(MASK.to_grid(), np.ones((16, 16), bool))
    codes = np.where(stored, random.integers(0, 2**bits, (48, 64)), zeros.repeat(group, 1))
    tensors = {"scales": scales.T.astype(np.float16)}
    if config["quant_method"] == "awq":
        order = 0, 2, 4, 6, 1, 3, 5, 7
        tensors |= {"qweight": words(codes.T, 4, order), "qzeros": words(zeros.T, 4, order)}
    else:
        less = 0 if config.get("checkpoint_format") == "gptq_v2" else 1
        tensors["qweight"] = words(codes, bits).T
        tensors["qzeros"] = words((zeros.T - less) % 2**bits, bits)
        tensors["g_idx"] = np.arange(64, dtype=np.int32) // group
    weights = (codes - zeros.repeat(group, 1)) * scales.repeat(group, 1)
    return {f"fc.{name}": torch.tensor(each) for name, each in tensors.items()}, weights


@pytest.mark.parametrize(
    "config",
    [
        GPTQ,
        GPTQ | {"bits": 8},
        GPTQ | {"group_size": -1, "desc_act": True},
        GPTQ | {"checkpoint_format": "gptq_v2"},
        AWQ,
    ],
)
def test_a_checkpoint_gives_its_weights(config):
    tensors, weights = checkpoint(config)
    for blocks in ({"block": 16}, {"mask": MASK}):
        made = QuantizedMatrix.from_checkpoint(tensors, "fc", config, **blocks)
        assert made.mask == MASK and made.dequantize().dtype == np.float16
        np.testing.assert_array_equal(made.dequantize().toarray(), weights)
    np.testing.assert_array_equal(made.linear(np.eye(64, dtype=np.float32)), weights.T)


@pytest.mark.parametrize(
    ("changes", "replaced", "message"),
    [
        ({"quant_method": "bitsandbytes"}, {}, "must be one of gptq, awq"),
        ({"checkpoint_format": "marlin"}, {}, "'marlin'"),
        ({"quant_method": "awq", "version": "gemv"}, {}, "'gemv'"),
        ({"quant_method": "awq"}, {}, "do not fit"),
        ({"bits": 3}, {}, "bits are 3"),
        ({"bits": 8}, {}, "do not fit"),
        ({"group_size": 16}, {}, "do not fit"),
        ({}, {"fc.g_idx": torch.arange(64) % 2}, "act-order"),
        ({}, {"fc.qweight": torch.zeros(8, 48)}, "int32"),
    ],
)
def test_other_formats_are_refused(changes, replaced, message):
    with pytest.raises(InputError, match=message):
        QuantizedMatrix.from_checkpoint(checkpoint(GPTQ)[0] | replaced, "fc", GPTQ | changes)


def test_the_stored_zero_points_of_symmetric_gptq_are_not_taken_as_they_are():
    codes, scales = np.full((48, 64), 9), np.ones((48, 2))
    with pytest.raises(InputError, match="how GPTQ stores 8"):
        QuantizedMatrix(MASK, "int4", codes, scales, np.full((48, 2), 7), group=32)
    made = QuantizedMatrix(MASK, "int4", codes, scales, np.full((48, 2), 8), group=32)
    assert (made.dequantize().values == 1).all()
