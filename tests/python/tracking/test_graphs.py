"""No CUDA graph, captured by hand or by `torch.compile`, runs on old or freed memory."""

import copy
import gc

import pytest
import torch

import maskforge
import maskforge.torch as mft
from maskforge import patterns
from maskforge.torch import BlockSparseLinear
from support import dense_of, elements, needs_gpu

pytestmark = needs_gpu

BF16, BATCH, SIZE = torch.bfloat16, 256, 512
MASK, OTHER = (patterns.uniform((SIZE, SIZE), 64, 0.25, seed=seed) for seed in (1, 2))


@pytest.fixture(autouse=True)
def one_tuning_point(settings):
    maskforge.configure(batches=[BATCH])
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()


def make(kind, mask=MASK):
    """Autocast makes a frozen float32 layer keep a second copy of its values."""
    if kind == "quantized":
        weight = torch.randn(SIZE, SIZE, device="cuda", dtype=BF16)
        return mft.QuantizedLinear.from_dense(weight, mask, quantization="int4")
    dtype = torch.float32 if kind == "copy" else BF16
    layer = BlockSparseLinear(mask, False, device="cuda", dtype=dtype)
    return layer if kind == "live" else layer.freeze()


def normal():
    return torch.randn(BATCH, SIZE, device="cuda", dtype=BF16)


def assert_right(layer, x, y):
    if isinstance(layer, mft.QuantizedLinear):
        weight = torch.tensor(layer.matrix.dequantize().toarray(), device="cuda")
    else:
        weight = layer.to_dense().to(BF16)
    wanted = x.double() @ weight.double().T
    assert (y - wanted).norm() < 2**-8 * wanted.norm()


def captured(layer):
    x, graph = normal(), torch.cuda.CUDAGraph()
    with torch.no_grad(), torch.autocast("cuda", BF16):
        layer(x)
        with torch.cuda.graph(graph):
            y = layer(x)
    return graph, x, y


def copy_into(layer, other):
    for own, new in zip(layer.state_dict().values(), other.state_dict().values(), strict=True):
        own.data.copy_(new)


@pytest.mark.parametrize("kind", ["live", "frozen", "copy", "quantized"])
def test_a_captured_graph_follows_new_values(kind):
    layer = make(kind)
    graph, x, y = captured(layer)
    graph.replay()
    for write in (copy_into, lambda own, other: own.load_state_dict(other.state_dict())):
        write(layer, make(kind, OTHER if kind == "live" and layer.mask == MASK else MASK))
        graph.replay()
        assert_right(layer, x, y)


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ("live", lambda layer: layer.freeze()),
        ("live", lambda layer: layer.set_capacity(40)),
        ("live", lambda layer: layer.cpu()),
        ("live", lambda layer: setattr(layer.weight, "data", layer.weight.data * 2)),
        ("live", lambda layer: layer._parameters.update(weight=make("live").weight)),
        ("frozen", lambda layer: layer.unfreeze()),
        ("frozen", lambda layer: layer.load_state_dict(make("live", OTHER).state_dict())),
        ("copy", lambda layer: copy_into(layer, make("copy", OTHER))),
        ("quantized", lambda layer: layer.half()),
    ],
)
def test_a_graph_that_cannot_follow_is_refused(kind, change):
    layer = make(kind)
    graph, _, _ = captured(layer)
    graph.replay()
    change(layer)
    with pytest.raises(maskforge.Error, match="capture the graph again"):
        graph.replay()


@pytest.mark.parametrize("kind", ["live", "frozen", "copy", "quantized"])
def test_a_replay_visits_no_layer_that_is_as_it_was(kind, monkeypatch):
    layer = make(kind)
    graph, x, y = captured(layer)
    graph.replay()
    with monkeypatch.context() as patch:
        patch.setattr(type(layer._holder()), "sync", None)
        graph.replay()
    assert_right(layer, x, y)


@pytest.mark.parametrize("kind", ["live", "copy", "quantized"])
def test_the_graph_of_a_dropped_layer_is_refused(kind):
    layer = make(kind)
    graph, _, _ = captured(layer)
    graph.replay()
    del layer
    gc.collect()
    with pytest.raises(maskforge.Error, match="capture the graph again"):
        graph.replay()


@pytest.mark.parametrize("kind", ["live", "frozen", "copy", "quantized"])
def test_reduce_overhead_follows_every_change(kind, monkeypatch):
    layer = make(kind)
    compiled = torch.compile(layer, mode="reduce-overhead", fullgraph=True)
    changes = [
        lambda: None,
        lambda: copy_into(layer, make(kind)),
        lambda: layer.load_state_dict(make(kind).state_dict()),
        lambda: layer.cpu().cuda(),
    ]
    if kind != "quantized":
        changes.append(lambda: layer.load_state_dict(make(kind, OTHER).state_dict()))

    def run():
        torch.compiler.cudagraph_mark_step_begin()
        x = normal()
        with torch.no_grad(), torch.autocast("cuda", BF16):
            return x, compiled(x)

    for change in changes:
        change()
        for _ in range(4):
            assert_right(layer, *run())
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == 0
    # Once it is captured, nothing is packed or read again.
    monkeypatch.setattr(maskforge._layers.Layer, "_pack", None)
    monkeypatch.setattr(mft._tracking._holder, "read", None)
    for _ in range(2):
        run()


@pytest.mark.parametrize("kind", ["live", "frozen", "copy", "quantized"])
def test_reduce_overhead_takes_a_layer_that_never_ran(kind):
    compiled = torch.compile(lambda layer, x: layer(x), mode="reduce-overhead", fullgraph=True)
    for layer in [make(kind), make(kind, OTHER)]:
        for _ in range(4):
            torch.compiler.cudagraph_mark_step_begin()
            x = normal()
            with torch.no_grad(), torch.autocast("cuda", BF16):
                y = compiled(layer, x)
            assert_right(layer, x, y)


def test_adapters_train_on_a_frozen_layer_under_reduce_overhead():
    layer = make("copy")
    compiled = torch.compile(layer, mode="reduce-overhead", fullgraph=True)
    for step in range(5):
        torch.compiler.cudagraph_mark_step_begin()
        if step == 4:
            layer.weight.data.neg_()
        x, dy = normal().requires_grad_(), normal()
        with torch.autocast("cuda", BF16):
            y = compiled(x)
        assert_right(layer, x.detach(), y.detach())
        y.backward(dy)
        wanted = dy.double() @ layer.to_dense().to(BF16).double()
        assert (x.grad - wanted).norm() < 2**-8 * wanted.norm()


def test_a_captured_optimiser_and_an_average_follow_a_new_mask():
    layer, x = make("live").float(), normal()
    average, graph = copy.deepcopy(layer), torch.cuda.CUDAGraph()
    optimizer = torch.optim.SGD(layer.parameters(), 1e-3, momentum=0.5)

    def step():
        optimizer.zero_grad(set_to_none=False)
        with torch.autocast("cuda", BF16):
            layer(x).sum().backward()
        optimizer.step()

    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        step()
        torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        step()
    momentum = optimizer.state[layer.weight]["momentum_buffer"]
    old, before = dense_of(layer, momentum), average.to_dense().detach()
    layer.load_state_dict(make("live", OTHER).state_dict())
    graph.replay()
    stored = elements(OTHER, "cuda")
    torch.testing.assert_close(
        dense_of(layer, momentum), old * stored / 2 + dense_of(layer, layer.weight.grad)
    )
    average.weight.data.lerp_(layer.weight.data, 0.5)
    wanted = (before * stored + layer.to_dense().detach()) / 2
    graph.replay()
    torch.testing.assert_close(average.to_dense(), wanted)
