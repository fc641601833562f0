import copy
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import scipy.sparse
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import maskforge
import maskforge.torch as mft
from maskforge import InputError, patterns
from maskforge.torch import BlockSparseLinear
from support import (
    OTHER,
    RAGGED,
    as_dense,
    assert_matches_masked_dense,
    assert_near,
    dense_of,
    elements,
    misaligned,
)


@pytest.fixture
def layer():
    return BlockSparseLinear(RAGGED, capacity=RAGGED.blocks + 3)


def check(layer, run=None, dtype=torch.float32):
    x, dy = torch.randn(5, 27, dtype=layer.weight.dtype), torch.randn(5, 22, dtype=dtype)
    assert_matches_masked_dense(layer, x, dy, run)


def check_forward(layer, x):
    wanted = x.double() @ dense_of(layer).double().T + layer.bias.double()
    assert_near(layer(x), wanted, x.dtype)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
def test_all_products_match_masked_dense(layer, dtype):
    check(layer.to(dtype), dtype=dtype)


@pytest.mark.parametrize(
    ("shape", "block", "density"), [((30, 20), 10, 0.5), ((7, 9), 1, 0.3), ((8, 8), 4, 0)]
)
def test_other_blocks_and_the_empty_mask(shape, block, density):
    layer = BlockSparseLinear(patterns.uniform(shape, block, density))
    assert_matches_masked_dense(layer, torch.randn(3, shape[1]), torch.randn(3, shape[0]))


@pytest.mark.parametrize(
    "make",
    [
        lambda n: torch.randn(n),
        lambda n: torch.randn(0, n),
        lambda n: torch.randn(2, 3, 67, n),
        lambda n: torch.randn(n, 5).T,
        lambda n: torch.randn(5, n + 4)[:, 1 : n + 1],
        lambda n: torch.randn(5, 2 * n)[:, ::2],
        lambda n: torch.randn(4, 3, n).transpose(0, 1),
        lambda n: torch.randn(n).expand(6, n),
        lambda n: torch.randn(()).expand(6, n),
        lambda n: torch.randn(n + 5).unfold(0, n, 1),
        lambda n: misaligned(torch.randn(1, n)),
    ],
)
def test_any_rank_and_stride_of_the_input_and_the_gradient(layer, make):
    assert_matches_masked_dense(layer, make(27), make(22))


def test_parameters_at_odd_addresses(layer):
    for parameter in layer.parameters():
        parameter.data = misaligned(parameter.data)
    check(layer)
    check_forward(layer.freeze(), torch.randn(27))


@pytest.mark.parametrize("gated", [False, True])
def test_gradcheck(gated):
    layer = BlockSparseLinear(patterns.uniform((5, 7), (2, 3), 0.5), capacity=6).double()
    if gated:
        mft.add_gates(layer)
    names = [name for name, _ in layer.named_parameters()]

    def run(x, *parameters):
        return torch.func.functional_call(layer, dict(zip(names, parameters, strict=True)), x)

    x = torch.randn(2, 2, 7, dtype=torch.float64)
    inputs = [torch.randn_like(each).requires_grad_() for each in (x, *layer.parameters())]
    assert torch.autograd.gradcheck(run, inputs)
    assert torch.autograd.gradgradcheck(run, inputs)


def test_the_operation_passes_opcheck(layer):
    x = torch.randn(3, 27, requires_grad=True)
    torch.library.opcheck(
        torch.ops.maskforge.linear.default, (x, layer.weight, layer.bias, [*layer.buffers()], 22)
    )


def test_autocast_computes_in_16_bits_and_keeps_the_gradient_in_32(layer):
    def run(x):
        with torch.autocast("cpu", torch.bfloat16):
            return layer(x)

    check(layer, run, torch.bfloat16)
    x = torch.randn(5, 27).bfloat16()
    run(x).sum().backward()
    wanted = x.double().sum(0) * elements(RAGGED)
    assert_near(as_dense(layer.weight.grad, RAGGED), wanted, torch.float32)


def test_one_compiled_graph_serves_equal_layers_and_new_masks(layer):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(lambda layer, x: layer(x), fullgraph=True, backend=backend)
    check(layer, lambda x: compiled(layer, x))
    assert "maskforge.linear" in graphs[0].code
    twin = copy.deepcopy(layer)
    twin.set_mask(OTHER)
    layer.set_mask(patterns.uniform((22, 27), (4, 8), 0.2))
    for each in (layer, twin):
        check(each, lambda x, each=each: compiled(each, x))
    assert len(graphs) == (1 if torch.__version__ >= "2.5" else 2)  # 2.4 compiles for each module


def test_compiling_with_autocast_and_dynamic_shapes(layer):
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager", dynamic=True)

    def run(x):
        with torch.autocast("cpu", torch.bfloat16):
            return compiled(x)

    for batch in (3, 8):
        x, dy = torch.randn(batch, 2, 27), torch.randn(batch, 2, 22).bfloat16()
        assert_matches_masked_dense(layer, x, dy, run)


def test_tracers_see_the_operation(layer):
    from torch.fx.experimental.proxy_tensor import make_fx

    x, other = torch.randn(2, 2, 27)
    assert torch.equal(make_fx(layer)(x)(other), layer(other))
    assert copy.deepcopy(layer).to("meta")(x.to("meta")).shape == (2, 22)


def test_activation_checkpoints_and_changes_of_the_output_in_place(layer):
    check(layer, lambda x: checkpoint(layer, x, use_reentrant=False))
    check(layer, lambda x: layer(x).mul_(2).div_(2))


def test_values_are_read_in_place_until_they_are_frozen(layer):
    x = torch.randn(4, 27)
    check_forward(layer, x)
    layer.weight.data.mul_(2)
    check_forward(layer, x)
    before = layer(x)

    layer.freeze()
    assert layer.capacity == RAGGED.blocks and not layer.weight.requires_grad
    maskforge.configure(on_miss="fail")  # freeze() has requested all that inference needs
    with torch.inference_mode():
        assert_near(layer(x), before, torch.float32)
    assert [(kernel.product, RAGGED.hash in kernel.miss) for kernel in layer.kernels] == [
        ("forward", True)
    ]
    with pytest.raises(InputError, match="unfreeze"):
        layer.set_mask(OTHER)
    maskforge.configure(on_miss="heuristic")
    check(layer.unfreeze())


def test_a_frozen_layer_never_runs_stale_values(layer):
    x = torch.randn(4, 27, requires_grad=True)
    layer.freeze()
    [dx] = torch.autograd.grad(layer(x).sum(), x)
    assert_near(dx, as_dense(layer.weight, RAGGED).sum(0).expand(4, 27), torch.float32)
    layer.weight.mul_(2)
    check_forward(layer, x)
    layer.load_state_dict(BlockSparseLinear(patterns.uniform((22, 27), (4, 8), 0.8)).state_dict())
    check_forward(layer, x)
    check_forward(copy.deepcopy(layer), x)
    check_forward(layer.double(), x.double())
    assert layer.frozen


@torch.inference_mode()
def test_a_layer_made_in_inference_mode():
    check_forward(BlockSparseLinear(RAGGED).freeze(), torch.randn(27))


def test_threads_share_a_layer(layer):
    inputs = torch.randn(8, 200, 27)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda x: check_forward(layer, x), inputs))


def test_frozen_bsr_values_are_held_once():
    layer = BlockSparseLinear(patterns.uniform((256, 256), 16, 0.1)).freeze()
    [packed] = layer._sparsity._packed.values()
    assert packed.memory.data_ptr() == layer.weight.data_ptr()
    check_forward(layer, torch.randn(3, 256))


def test_copies_are_independent(layer):
    check(layer)
    file = io.BytesIO()
    torch.save(layer, file)
    file.seek(0)
    for twin in (copy.deepcopy(layer), torch.load(file, weights_only=False)):
        assert torch.equal(twin.weight, layer.weight)
        twin.set_mask(OTHER)
        check(twin)
    assert layer.mask == RAGGED
    check(layer)


def test_a_layer_made_on_the_meta_device():
    with torch.device("meta"):
        layer = BlockSparseLinear(RAGGED)
    layer.to_empty(device="cpu").reset_parameters()
    check(layer)
    assert layer.weight.count_nonzero() == elements(RAGGED).sum()


def test_a_new_mask_keeps_survivors_with_their_state_and_compiles_nothing(layer):
    optimizer = torch.optim.Adam(layer.parameters())
    check(layer)
    layer(torch.randn(4, 27)).square().sum().backward()
    optimizer.step()
    state = optimizer.state[layer.weight]
    tensors = [layer.weight, layer.weight.grad, state["exp_avg"], state["exp_avg_sq"]]
    addresses = [each.data_ptr() for each in tensors]
    wanted = [as_dense(each, RAGGED) for each in tensors]

    maskforge.configure(on_miss="fail")
    for density in (0.625, 0.3, 0, 0.5):
        mask = patterns.uniform((22, 27), (4, 8), density, seed=3)
        layer.set_mask(mask, optimizer)
        wanted = [each * elements(mask) for each in wanted]
        for tensor, dense in zip(tensors, wanted, strict=True):
            assert torch.equal(dense_of(layer, tensor), dense)
            assert tensor.count_nonzero() == dense.count_nonzero()
        check(layer)
    assert [each.data_ptr() for each in tensors] == addresses


@pytest.mark.parametrize("seed", range(5))
def test_blocks_too_large_to_move_all_at_once(seed):
    old, new = (patterns.uniform((1024, 2048), 256, 0.7, seed + shift) for shift in (0, 9))
    layer = BlockSparseLinear(old)
    wanted = layer.to_dense() * elements(new)
    layer.set_mask(new)
    assert torch.equal(layer.to_dense(), wanted)


def test_a_mask_cannot_change_between_forward_and_backward(layer):
    y = layer(torch.randn(2, 27))
    layer.set_mask(OTHER)
    with pytest.raises(RuntimeError, match="mask has changed"):
        y.sum().backward()


def test_more_capacity(layer):
    check(layer)
    full, before = patterns.uniform((22, 27), (4, 8), 1), layer.to_dense()
    with pytest.raises(InputError, match="capacity is 15"):
        layer.set_mask(full)
    layer.set_capacity(24)
    layer.set_mask(full)
    assert torch.equal(layer.to_dense(), before)
    check(layer)


@pytest.mark.parametrize("convert", [torch.clone, torch.Tensor.to_sparse, scipy.sparse.csr_array])
def test_from_dense(convert):
    weight = torch.randn(22, 27)
    layer = BlockSparseLinear.from_dense(convert(weight), RAGGED, capacity=20)
    assert torch.equal(layer.to_dense(), weight * elements(RAGGED))
    assert layer.bias is None and layer.weight.shape == (20, 4, 8)


def run_with(layer, **parameters):
    torch.func.functional_call(layer, parameters, torch.randn(27))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda layer: layer(torch.randn(3, 22)), r"takes \(\.\.\., 27\)"),
        (lambda layer: layer(torch.randn(())), r"takes \(\.\.\., 27\)"),
        (lambda layer: layer(torch.randn(27).double()), "the layer is torch.float32"),
        (lambda layer: layer.to("meta")(torch.randn(27)), "on meta"),
        (lambda layer: run_with(layer, weight=torch.randn(22, 27)), "from_dense"),
        (lambda layer: run_with(layer, bias=torch.randn(21)), "the bias is"),
        (lambda layer: layer.set_mask(patterns.uniform((22, 27), 4, 0.1)), "but the layer has"),
        (lambda layer: layer.set_capacity(3), "from 12 to 24"),
        (lambda layer: BlockSparseLinear(27, 22), "maskforge.Mask"),
        (lambda layer: BlockSparseLinear.from_dense(torch.ones(27, 22), RAGGED), "the mask is"),
        (lambda layer: mft.sparsify(nn.Linear(4, 4), 2, 0.5), "from_dense"),
    ],
)
def test_bad_input_is_refused(layer, call, message):
    with pytest.raises(InputError, match=message):
        call(layer)
