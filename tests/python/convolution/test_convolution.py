"""Convolutions against PyTorch's on the masked weights."""

import copy
import io
import pickle
import random

import pytest
import torch
from torch import nn

import maskforge
import maskforge.torch as mft
from maskforge import InputError, patterns
from support import assert_near, dense_twin, elements, needs_gpu, on_each_device

SPARSE = {nn.Conv1d: mft.BlockSparseConv1d, nn.Conv2d: mft.BlockSparseConv2d}


def stored(mask, weight):
    """True at each element of a convolution's weight that lies in a stored block."""
    taps = elements(mask, weight.device).unflatten(1, (*weight.shape[2:], -1))
    return taps[..., : weight.shape[1]].movedim(-1, 1)


def pair(dense, block, density=0.5, seed=0):
    """The sparse layer, and the dense one with its weight masked."""
    kind = SPARSE[type(dense)]
    mask = patterns.uniform(kind.as_matrix(dense.weight, block).shape, block, density, seed=seed)
    names = "stride", "padding", "dilation", "padding_mode"
    layer = kind.from_dense(dense.weight, mask, dense.bias, **{x: getattr(dense, x) for x in names})
    dense.weight.data *= stored(mask, dense.weight)
    return layer, dense


def small(**options):
    return pair(nn.Conv2d(6, 10, (2, 3), (2, 1), 1, **options), 4)


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def assert_matches(layer, dense, x, run=None):
    """y and all gradients, against float64 on the host."""
    dense, wide = copy.deepcopy(dense).to("cpu", torch.float64), x.cpu().double().requires_grad_()
    x = x.detach().requires_grad_()
    y, wanted = (run or layer)(x), dense(wide)
    dy = torch.randn_like(y)
    dx, *others = torch.autograd.grad(y, (x, *layer.parameters()), dy)
    gradients = torch.autograd.grad(wanted, (wide, *dense.parameters()), dy.cpu().double())
    dw = torch.func.functional_call(Matrix(layer), {"layer.weight": others[0]}, ())
    masked = gradients[1] * stored(layer.mask, gradients[1])
    got = {"y": y, "dx": dx, "dw": dw, "bias": others[-1]}
    for name, own in zip(got, (wanted, gradients[0], masked, *gradients[2:]), strict=False):
        try:
            assert_near(got[name].detach().cpu(), own.detach(), x.dtype)
        except AssertionError as error:
            kernels = [(each.product, each.family) for each in layer.kernels]
            raise AssertionError(f"{name} of {layer} on {x.shape} by {kernels}: {error}") from None


class Matrix(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self):
        return self.layer.to_dense()


def random_pair(seed, dtype, blocks, unit):
    draw = random.Random(seed)
    axes = 1 if seed % 3 == 2 else 2
    kernel, stride, padding, dilation = (
        tuple(draw.choice(choices) for _ in range(axes))
        for choices in ((1, 2, 3, 3, 4), (1, 1, 2, 3), (0, 1, 1, 3), (1, 1, 2))
    )
    channels = [unit * draw.randint(1, 20) for _ in range(2)]
    kind = (nn.Conv1d, nn.Conv2d)[axes - 1]
    dense = kind(*channels, kernel, stride, padding, dilation, bias=seed % 2 == 0, dtype=dtype)
    return pair(dense, draw.choice(blocks), draw.choice((0.2, 0.5, 1.0)), seed)


def check_random_shape(layer, dense, seed, device):
    layer, draw = layer.to(device), random.Random(seed)
    for batch, arrange in ((3, channels_last), (1, torch.clone), (9, channels_last)):
        sizes = [7 + draw.randrange(12) for _ in dense.kernel_size]
        x = arrange(torch.randn(batch, dense.in_channels, *sizes).to(layer.weight))
        assert_matches(layer, dense, x)
    assert len(layer.kernels) == 3  # new sizes compile nothing
    with torch.no_grad():
        wanted = copy.deepcopy(dense).double()(x.cpu().double())
        assert_near(layer.freeze()(x).cpu(), wanted, x.dtype)


@pytest.mark.parametrize("seed", range(9))
def test_random_shapes_match_pytorch(seed):
    dtype = (torch.float32, torch.float64, torch.bfloat16, torch.float16)[seed % 4]
    layer, dense = random_pair(seed, dtype, [(4, 4), (3, 5), (8, 16), (1, 1)], 1)
    check_random_shape(layer, dense, seed, "cpu")


@needs_gpu
@pytest.mark.parametrize("seed", range(5))
def test_random_shapes_match_pytorch_on_a_gpu(seed):
    maskforge.configure(batches=[1024])
    dtype = torch.float32 if seed == 4 else (torch.bfloat16, torch.float16)[seed % 2]
    layer, dense = random_pair(seed, dtype, [(32, 32), (64, 64)], 8)
    check_random_shape(layer, dense, seed, "cuda")


@needs_gpu
def test_a_gpu_graph_replays_a_resnet_layer_under_autocast():
    maskforge.configure(batches=[4096])
    layer, dense = pair(nn.Conv2d(128, 128, 3, padding=1).bfloat16(), 64, 0.25)
    x = channels_last(torch.randn(8, 128, 28, 28, device="cuda").bfloat16())
    assert_matches(layer.cuda(), dense, x)
    layer.float().freeze()
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad(), torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
        layer(x)
        with torch.cuda.graph(graph):
            y = layer(x)
    x.normal_()
    graph.replay()
    assert_near(y.cpu(), dense.double()(x.cpu().double()).detach(), torch.bfloat16)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("padding", "mode"), [("same", "zeros"), ("valid", "zeros"), ((1, 2), "reflect")]
)
def test_paddings(padding, mode):
    layer, dense = pair(nn.Conv2d(6, 10, (2, 3), 1, padding, padding_mode=mode), 4)
    assert_matches(layer, dense, torch.randn(2, 6, 5, 7))
    assert repr(dense_twin(nn.Sequential(layer))[0]) == repr(dense)


def test_the_output_has_the_format_of_the_input():
    layer, dense = small()
    x = torch.randn(2, 6, 5, 7)
    assert layer(x).is_contiguous()
    assert layer(channels_last(x)).is_contiguous(memory_format=torch.channels_last)
    sliced = channels_last(torch.randn(2, 9, 5, 7))[:, 2:8]
    for each in (x[0], x[:0], x[:, :, ::2], sliced, x[:1].expand(3, -1, -1, -1)):
        assert_matches(layer, dense, each)


def test_shapes_that_do_not_fit_are_named():
    layer, dense = small()
    with pytest.raises(InputError, match=r"\(2, 7, 5, 5\).*6, height, width.*\(10, 48\)"):
        layer(torch.randn(2, 7, 5, 5))
    with pytest.raises(InputError, match=r"\(10, 48\).*kernel of \(3, 3\)"):
        mft.BlockSparseConv2d(layer.mask, 3)
    with pytest.raises(InputError, match=r"\(10, 6, 3, 3\).*\(10, 72\).*\(10, 48\)"):
        mft.BlockSparseConv2d.from_dense(torch.ones(10, 6, 3, 3), layer.mask)
    with pytest.raises(InputError, match=r"\(10, 6, 3, 3\).*\(10, 72\).*\(10, 48\)"):
        mft.sparsify(nn.Sequential(nn.Conv2d(6, 10, 3)), masks={"0": layer.mask})
    with pytest.raises(InputError, match="images of 1x2 are too small for a kernel of 2x3"):
        mft.BlockSparseConv2d(layer.mask, (2, 3))(torch.randn(1, 8, 1, 2))
    with pytest.raises(InputError, match="float64"):
        layer(torch.randn(2, 6, 5, 5).double())


def test_second_derivatives():
    layer, _ = small(dtype=torch.float64)
    x = torch.randn(1, 6, 3, 2, dtype=torch.float64, requires_grad=True)

    def run(x, weight):
        return torch.func.functional_call(layer, {"weight": weight}, x)

    assert torch.autograd.gradgradcheck(run, (x, layer.weight), fast_mode=True)


def test_copies_and_state_dicts():
    (layer, dense), x = small(), torch.randn(2, 6, 5, 7)
    other = mft.BlockSparseConv2d(
        patterns.uniform((10, 48), 4, 0.25, seed=1), (2, 3), (2, 1), 1, in_channels=6
    )
    assert other.weight.count_nonzero() == other.to_dense().count_nonzero()
    assert layer.state_dict()["weight_window"].tolist() == [2, 3, 2, 1, 1, 1, 1, 1, 6]
    other.load_state_dict(layer.state_dict())
    for each in (other, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(each(x), layer(x))
    other.reset_parameters()
    other.load_state_dict(dense.state_dict())
    assert torch.equal(other(x), layer(x))


def test_compiled_and_exported():
    layer, dense = small()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    for size in ((5, 7), (8, 4)):
        assert_matches(layer, dense, torch.randn(2, 6, *size), compiled)
    x, file = torch.randn(2, 6, 5, 7), io.BytesIO()
    torch.export.save(torch.export.export(layer, (x,)), file)
    assert torch.equal(torch.export.load(file).module()(x), layer(x))


def test_masks_change_while_it_trains():
    (layer, dense), x = small(), torch.randn(2, 6, 5, 7)
    model, before = nn.Sequential(layer), layer.mask
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with mft.Regrowth(model, optimizer, end=10, every=1).step(1):
        model(x).square().sum().backward()
    dense(x).square().sum().backward()
    grown = layer.mask.to_grid() & ~before.to_grid()
    tiles = nn.functional.pad(layer.as_matrix(dense.weight.grad, 4), (0, 0, 0, 2))
    norms = tiles.view(3, 4, 12, 4).norm(dim=(1, 3)).numpy()
    assert norms[grown].min() >= norms[~grown & ~before.to_grid()].max()
    mft.prune(model, 0.25)
    assert_matches(layer, dense_twin(model)[0], x)


@on_each_device
def test_winners_serve_the_size_that_was_tuned_and_others(device, tmp_path):
    maskforge.configure(database=tmp_path / "kernels.db", on_miss="fail")
    layer, dense = pair(nn.Conv2d(32, 32, 3, padding=1), 16)
    model, x = nn.Sequential(layer).to(device), torch.randn(2, 32, 6, 5, device=device)
    (result,) = mft.tune(model, x, freeze=True, effort="quick", budget=2, progress=False)
    assert (result.product, result.batch) == ("forward", 2)
    for own in (model, copy.deepcopy(model)):
        for each in (x, torch.randn(3, 32, 9, 11, device=device)):
            torch.testing.assert_close(own(each).cpu(), dense(each.cpu()))
        assert [kernel.origin for kernel in own[0].kernels] == ["tuned"]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 1)
        self.plain = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8))
        self.norm, self.biased = nn.BatchNorm2d(8), nn.Conv2d(8, 8, 1)
        self.forked, self.forked_norm = nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8)
        self.walked = nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8))
        self.grouped = nn.Conv2d(8, 8, 1, groups=2)
        self.line = nn.Sequential(nn.Conv1d(8, 6, 2), nn.BatchNorm1d(6))
        for each in self.modules():
            if isinstance(each, nn.BatchNorm1d | nn.BatchNorm2d):
                for tensor in (each.weight, each.bias, each.running_mean, each.running_var):
                    tensor.data.uniform_(0.5, 2)

    def forward(self, x):
        x = self.forked(self.norm(self.biased(self.plain(self.stem(x)).relu())))
        x = x + self.forked_norm(x)
        for layer in self.walked:
            x = x + layer(x)
        return self.line(self.grouped(x).flatten(2))


def sparse_block(**options):
    model = Block().eval()
    masked = copy.deepcopy(model)
    report = mft.sparsify(model, 4, 0.5, **options)
    for name, mask in report.converted.items():
        weight = masked.get_submodule(name).weight
        weight.data *= stored(mask, weight)
    return model, masked, report


def test_sparsify_folds_only_what_it_may_and_densify_undoes_it():
    (model, masked, report), x = sparse_block(), torch.randn(2, 3, 4, 5)
    assert report.folded == {"plain.1": "plain.0", "norm": "biased", "line.1": "line.0"}
    assert [*report.converted] == ["plain.0", "biased", "forked", "walked.0", "line.0"]
    assert "narrower" in report.skipped["stem"] and "grouped" in report.skipped["grouped"]
    torch.testing.assert_close(model(x), masked(x))
    mft.densify(model)
    assert repr(model) == repr(masked)
    torch.testing.assert_close(model(x), masked(x))


def test_sparsify_keeps_norms_that_learn_and_finds_zeros():
    assert not mft.sparsify(Block(), 4, 0.5).folded
    model, masked, report = sparse_block(fold_norms=False)
    assert not report.folded
    for block in (4, None):
        twin, x = copy.deepcopy(masked), torch.randn(2, 3, 4, 5)
        assert mft.sparsify(twin, block).converted.keys() == report.converted.keys()
        torch.testing.assert_close(twin(x), masked(x))
    assert "convolution" in mft.quantize(model, "int8").skipped["biased"]


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_folded_model_loads_into_its_architecture(device, tmp_path):
    (saved, _, _), x = sparse_block(), torch.randn(2, 3, 4, 5)
    mft.save(saved, tmp_path / "model.safetensors")
    with torch.device(device):
        model = Block().eval()
    mft.load(model, tmp_path / "model.safetensors")
    assert torch.equal(model(x), saved(x))
    torch.testing.assert_close(dense_twin(model)(x), saved(x))


def test_a_converted_conv1d_gives_what_a_model_can_view():
    model = nn.Sequential(nn.Conv1d(8, 8, 3))
    mft.sparsify(model, 4, 0.5)
    x = torch.randn(2, 5, 8).transpose(1, 2)
    torch.testing.assert_close(model(x).view(2, -1), dense_twin(model)(x).view(2, -1))


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls.add_(1)
        return self.norm(self.conv(x))


class Optional(Pair):
    def forward(self, x, skip=None):
        y = self.conv(x)
        return self.norm(y) + (y if skip is None else skip)


class Supervised(Pair):
    def forward(self, x):
        y = self.conv(x)
        return (self.norm(y), y) if self.training else self.norm(y)


class Keeping(Pair):
    def forward(self, x):
        self.features = self.conv(x)
        return self.norm(self.features)


class Embedding(Pair):
    def embed(self, x):
        return self.conv(x)


class Reaching(nn.Module):
    def __init__(self):
        super().__init__()
        self.pair = Pair()

    def forward(self, x):
        return self.pair(x) + self.pair.conv(x)


class Calling(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4))

    def forward(self, x):
        return self.features(x if x.dim() == 4 else x[None])


class Slicing(Calling):
    def forward(self, x):
        return self.features[:1](x)


class Perceptual(nn.Module):
    def __init__(self):
        super().__init__()
        self.network = Calling()

    def forward(self, x):
        return [x := layer(x) for layer in self.network.features]


@pytest.mark.parametrize(
    "kind", [Pair, Calling, Optional, Supervised, Keeping, Embedding, Reaching, Slicing, Perceptual]
)
def test_a_norm_stays_if_other_code_sees_its_input(kind):
    model = kind().eval()
    report = mft.sparsify(model, 2, 0.5)
    assert report.converted and bool(report.folded) == (kind in (Pair, Calling))
    assert getattr(model, "calls", 0) == 0


def test_folding_and_densify_leave_earlier_state_dicts_alone():
    model = Block().eval()
    for change in (lambda: mft.sparsify(model, 4, 0.5), lambda: mft.densify(model)):
        state = model.state_dict()
        before = copy.deepcopy(state)
        change()
        torch.testing.assert_close(state, before, rtol=0, atol=0)


def test_densify_gives_back_the_norms_as_they_were():
    model, masked, _ = sparse_block()
    with pytest.warns(UserWarning, match="trains without them.*fold_norms=False"):
        model.train()
    mft.densify(model)
    torch.testing.assert_close(model.state_dict(), masked.state_dict())
    assert model.forked(torch.randn(2, 8, 4, 5)).is_contiguous()


@pytest.mark.parametrize("bias", [False, True])
def test_densify_keeps_a_trained_channel_whose_norm_had_no_scale(bias):
    model = nn.Sequential(nn.Conv2d(4, 4, 1, bias=bias), nn.BatchNorm2d(4)).eval()
    model[1].weight.data[0] = 0
    mft.sparsify(model, 2, 1)
    for each in model.parameters():
        each.data += 1
    x = torch.randn(2, 4, 3, 3)
    torch.testing.assert_close(dense_twin(model)(x), model(x))


@pytest.mark.parametrize("is_sparse", [False, True])
def test_a_folded_model_loads_a_checkpoint_with_norms(is_sparse, tmp_path):
    saved = sparse_block(fold_norms=False)[0] if is_sparse else Block().eval()
    mft.save(saved, tmp_path / "model.safetensors")
    (model, _, _), x = sparse_block(), torch.randn(2, 3, 4, 5)
    mft.load(model, tmp_path / "model.safetensors")
    assert torch.equal(model(x), saved(x))


def test_a_folded_resnet_survives_save_pretrained(tmp_path):
    transformers = pytest.importorskip("transformers", "5.17")
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8], depths=[1], layer_type="basic"
    )
    model, x = transformers.ResNetModel(config).eval(), torch.randn(1, 3, 16, 16)
    for each in model.modules():
        if isinstance(each, nn.BatchNorm2d):
            each.running_mean.uniform_(-1, 0)
    assert len(mft.sparsify(model, 4, 0.5).folded) == 2
    model.save_pretrained(tmp_path)
    loaded = transformers.ResNetModel.from_pretrained(tmp_path)
    for own in (loaded, dense_twin(loaded)):
        torch.testing.assert_close(own(x)[0], model(x)[0])
