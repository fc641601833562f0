"""2:4 and unstructured zeros within blocks, as SparseGPT and Wanda leave them."""

import copy
import json
import pickle

import numpy as np
import pytest
import safetensors.torch
import torch

import maskforge
import maskforge.torch as mft
from support import assert_near, mlp, needs_gpu, on_each_device

each_kind = pytest.mark.parametrize("kind", ["two_of_four", "bitmap"])
PROMISES = {"two_of_four": {"two_of_four": True}, "bitmap": {"nonzero_percent": 50}}


def prune(weight, kind):
    groups = weight.detach().view(-1, 4 if kind == "two_of_four" else weight.shape[1])
    groups.scatter_(1, groups.abs().argsort()[:, : groups.shape[1] // 2], 0)
    return weight


def pruned_model(kind, *sizes, device="cpu"):
    model = mlp(*sizes, bias=False, dtype=torch.bfloat16).to(device)
    for layer in model[::2]:
        prune(layer.weight, kind)
    return model


def promise_of(layer):
    (kernel,) = layer._sparsity._packed.values()
    settings = kernel._request.settings
    return {key: settings[key] for key in ("two_of_four", "nonzero_percent") if key in settings}


def assert_computes(layer, weight, batch=5):
    x = torch.randn(batch, weight.shape[1]).to(weight)
    with torch.no_grad():
        assert_near(layer(x), x.double() @ weight.double().T, x.dtype)


@on_each_device
@each_kind
def test_sparsify_takes_a_pruned_model_as_it_is(kind, device):
    model = pruned_model(kind, 200, 136, device=device)
    weight = model[0].weight.detach().clone()
    report = mft.sparsify(model)
    assert report.converted["0"].block == (64, 64)
    assert ("2:4" if kind == "two_of_four" else "unstructured") in str(report)
    mft.freeze(model)
    assert promise_of(model[0]) == PROMISES[kind]
    assert_computes(model[0], weight)


def reloaded(model, folder):
    mft.save(model, folder / "m.safetensors")
    fresh = mlp(128, 64, bias=False, dtype=torch.bfloat16)
    mft.load(fresh, folder / "m.safetensors")
    return fresh


def changed_by_a_step(model):
    before = model[0].to_dense().detach()
    model(torch.randn(8, 128).to(before)).square().sum().backward()
    torch.optim.AdamW(model.parameters(), 0.01).step()
    return model[0].to_dense() != before


@on_each_device
@each_kind
@pytest.mark.parametrize("is_reloaded", [False, True])
def test_training_keeps_the_zeros(kind, is_reloaded, device, tmp_path):
    model = pruned_model(kind, 128, 64)
    kept = model[0].weight != 0
    mft.sparsify(model)
    model = copy.deepcopy(reloaded(model, tmp_path) if is_reloaded else model)
    assert torch.equal(changed_by_a_step(model.to(device)).cpu(), kept)


def test_a_few_zeros_and_new_blocks_train_after_a_load(tmp_path):
    model = mlp(128, 64, bias=False, dtype=torch.bfloat16)
    mft.sparsify(model, 32, 1.0)
    model[0].weight.data[:3] = model[0].weight.data[..., ::5] = 0
    assert changed_by_a_step(reloaded(model, tmp_path)).all()


@each_kind
def test_pruning_blocks_and_loading_keep_the_zeros_too(kind, tmp_path):
    model, other = pruned_model(kind, 128, 64), mlp(128, 64, bias=False, dtype=torch.bfloat16)
    assert "get no gradient" in str(mft.sparsify(model, 32, 0.5))
    assert "get no gradient" not in str(mft.sparsify(other, 32, 0.5))
    assert changed_by_a_step(other).sum() > 0.99 * other[0].weight.numel()
    other.zero_grad()
    other.load_state_dict(model.state_dict())
    assert not other[0].keeps_zeros
    mft.save(model, tmp_path / "m.safetensors")
    mft.load(other, tmp_path / "m.safetensors")
    kept = model[0].to_dense() != 0
    for each in (model, other):
        assert torch.equal(changed_by_a_step(each), kept)
    model[0].keeps_zeros = False
    assert changed_by_a_step(model).sum() > 0.99 * model[0].weight.numel()


def test_two_of_four_in_small_blocks_survives_a_load(tmp_path):
    mft.sparsify(model := mlp(128, 64, bias=False, dtype=torch.bfloat16), 8, pattern="2:4")
    assert torch.equal(changed_by_a_step(reloaded(model, tmp_path)), model[0].to_dense() != 0)


@pytest.mark.parametrize("density", [None, 1.0])
@pytest.mark.parametrize(
    ("start", "dtype"),
    [
        (torch.nn.init.eye_, torch.bfloat16),
        (lambda w: w.triu_(-1).tril_(1), torch.bfloat16),
        (lambda w: w[:, 1::2].zero_(), torch.bfloat16),
        (lambda w: w[:, 16:].zero_(), torch.bfloat16),
        (lambda w: w[20:].zero_(), torch.bfloat16),
        (lambda w: w.clamp_(min=0), torch.float32),
    ],
)
def test_zeros_that_nobody_pruned_train(start, dtype, density, tmp_path):
    model, fresh = (mlp(128, 64, bias=False, dtype=dtype) for _ in range(2))
    start(model[0].weight.data)
    assert mft.sparsify(model, 32, density, max_density=1).converted
    mft.save(model, tmp_path / "m.safetensors")
    mft.load(fresh, tmp_path / "m.safetensors")
    for each in (model, fresh):
        x = torch.rand(8, 128).to(dtype) + 1
        assert torch.autograd.grad(each(x).sum(), each[0].weight)[0].all()


@on_each_device
@pytest.mark.parametrize(
    ("block", "dtype"),
    [(64, torch.bfloat16), ((3, 12), torch.float32), (4, torch.float64), (256, torch.float16)],
)
def test_the_kept_zeros_are_those_of_the_moment(block, dtype, device):
    mft.sparsify(model := mlp(516, 258, dtype=dtype).to(device), block, pattern="2:4")
    layer = model[0]
    plain = mft.BlockSparseLinear.from_dense(layer.to_dense(), layer.mask, layer.bias)
    x, dy = (torch.randn(8, size).to(layer.weight) for size in (516, 258))
    (whole,) = torch.autograd.grad(plain(x), plain.weight, dy)
    for _ in range(2):
        trained = layer.weight != 0
        trained[1] |= not trained[1].any()
        assert torch.equal(torch.autograd.grad(layer(x), layer.weight, dy)[0], whole * trained)
        layer.weight.data.copy_(layer.weight.roll(1, 2))
        layer.weight.data[0, 0] = layer.weight.data[1] = 0


@on_each_device
def test_every_way_to_the_weight_spares_its_zeros(device):
    mft.sparsify(model := mlp(16, 8, dtype=torch.float64).to(device), 8, pattern="2:4")
    layer, x = model[0], torch.randn(5, 16, dtype=torch.float64, device=device)

    def read(x):
        return torch.nn.functional.linear(x, layer.to_dense(), layer.bias)

    def derivatives(run, is_twice):
        own = x.clone().requires_grad_()
        (dw,) = torch.autograd.grad(run(own).square().sum(), layer.weight, create_graph=is_twice)
        return torch.autograd.grad(dw.sum(), (own, layer.weight)) if is_twice else dw

    wanted = derivatives(layer, False)
    assert torch.equal(wanted == 0, layer.weight == 0)
    compiled = (torch.compile(each, backend="aot_eager", fullgraph=True) for each in (layer, read))
    for run in (read, *compiled):
        torch.testing.assert_close(derivatives(run, False), wanted)
    torch.testing.assert_close(derivatives(layer, True), derivatives(read, True))


@on_each_device
def test_experts_can_keep_their_zeros(device):
    experts, source = (mft.GroupedLinear.dense(2, 32, 16, device=device) for _ in range(2))
    prune(source.weight, "two_of_four")
    experts.load_state_dict(source.state_dict())
    experts.keeps_zeros = True
    experts, ends = copy.deepcopy(experts), torch.tensor([4, 8], dtype=torch.int32, device=device)
    for result in (experts(torch.randn(8, 32, device=device), ends), experts.to_dense()):
        (dw,) = torch.autograd.grad(result.sum(), experts.weight)
        assert torch.equal(dw == 0, source.weight == 0)


@needs_gpu
def test_a_gpu_graph_keeps_the_zeros_or_is_refused():
    pruned = pruned_model("two_of_four", 128, 64, device="cuda")
    model = mlp(128, 64, bias=False, dtype=torch.bfloat16).cuda()
    for each in (pruned, model):
        mft.sparsify(each, 64, 1.0)
    x = torch.randn(8, 128).to(model[0].weight)

    def gradient():
        return torch.autograd.grad(model(x).square().sum(), model[0].weight)[0]

    def captured():
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            dw = gradient()
        graph.replay()
        return graph, dw

    gradient()
    graph, _ = captured()
    model.load_state_dict(pruned.state_dict())
    model[0].keeps_zeros = True
    with pytest.raises(maskforge.Error, match="capture the graph again"):
        graph.replay()
    assert torch.equal(captured()[1] == 0, pruned[0].weight == 0)


@pytest.mark.parametrize("block", [None, 64])
def test_a_float32_model_is_told_to_cast_first(block):
    assert "cast the model" in str(mft.sparsify(pruned_model("bitmap", 128, 64).float(), block))
    assert "cast the model" not in str(mft.sparsify(mlp(128, 64), block))


def test_distilling_keeps_unstructured_zeros():
    teacher = mlp(128, 64, dtype=torch.bfloat16)
    model = copy.deepcopy(teacher)
    kept = prune(model[0].weight, "bitmap") != 0
    before = model[0].weight.detach().clone()
    mft.sparsify(model)
    mft.distill(model, teacher, [*torch.randn(8, 16, 128).bfloat16() + 1], steps=3, progress=False)
    assert torch.equal(model[0].to_dense() != 0, kept)
    assert not torch.equal(model[0].to_dense(), before)


def test_other_zeros_keep_their_masks():
    def block_found(keep, dtype=torch.bfloat16, **options):
        model = mlp(128, 128, dtype=dtype)
        model[0].weight.data *= keep
        return mft.sparsify(model, **options).converted["0"].block

    draw = torch.rand(128, 128)
    assert block_found(draw < 0.5, torch.float32) == (1, 1)
    assert block_found(draw < 0.5, block=1) == (1, 1)
    assert block_found(draw < 0.1) == (1, 1)
    assert block_found((draw[:, :32] < 0.5).repeat_interleave(4, 1)) == (1, 4)
    assert block_found((draw[:32] < 0.5).repeat_interleave(4, 0)) == (4, 1)


@on_each_device
@each_kind
def test_a_write_that_breaks_the_pattern_takes_effect(kind, device):
    size = 128 if device == "cpu" else 8192
    model = pruned_model(kind, size, size, device=device)
    maskforge.configure(batches=[1])
    mft.sparsify(model)
    layer = model[0].freeze()
    assert device == "cpu" or layer.kernels[0].layout == kind
    layer.weight[0] = 0.25
    assert_computes(layer, layer.to_dense())


def test_a_frozen_layer_keeps_its_packed_copy_through_torch_load(tmp_path):
    model = pruned_model("bitmap", 128, 64)
    weight = model[0].weight.detach().clone()
    mft.sparsify(model, 1)
    layouts = [each.layout for each in model[0].freeze().kernels]
    assert "dense" in layouts
    torch.save(model, tmp_path / "m.pt")
    layer = torch.load(tmp_path / "m.pt", weights_only=False)[0]
    assert_computes(layer, weight)
    assert [each.layout for each in layer.kernels] == layouts


@each_kind
@pytest.mark.parametrize("is_converted", [False, True])
def test_the_command_tunes_what_the_layers_ask_for(kind, is_converted, command, tmp_path):
    model, file, database = pruned_model(kind, 136, 72), tmp_path / "m.safetensors", tmp_path / "db"
    if kind == "two_of_four":
        model[0].bias = torch.nn.Parameter(torch.ones(72, dtype=torch.bfloat16))
    if is_converted:
        mft.sparsify(model)
    safetensors.torch.save_file(model.state_dict(), file)
    flags = "--batch", 32, "--effort", "quick", "--device", "cpu", "--db", database
    assert f"detected {next(iter(PROMISES[kind]))}" in command("tune", file, *flags).stderr
    maskforge.configure(database=database, on_miss="fail")
    mft.sparsify(model)
    assert [each.origin for each in model[0].freeze().kernels] == ["tuned"]


@each_kind
def test_a_cpu_has_the_same_winners_with_a_promise_and_without(kind, tmp_path):
    weight = prune(torch.randn(64, 64).half(), kind)
    maskforge.configure(database=tmp_path / "db", on_miss="fail")
    plain, promised = (maskforge.matrix(weight, 64, **each) for each in ({}, PROMISES[kind]))
    first, second = (plain, promised) if kind == "bitmap" else (promised, plain)
    first.tune([8], device="cpu", effort="quick", progress=False)
    assert_computes(second.linear, weight)
    assert [each.origin for each in second.kernels] == ["tuned"]


@on_each_device
@each_kind
def test_a_matrix_keeps_its_promise_or_is_refused(kind, device):
    weight = prune(torch.randn(72, 136).half(), kind).to(device)
    matrix = maskforge.matrix(weight, 64, **PROMISES[kind])
    for each in (copy.copy(matrix), pickle.loads(pickle.dumps(matrix))):
        assert each._settings == matrix._settings
    assert_computes(matrix.linear, weight)
    weight[70] = 1
    with pytest.raises(maskforge.InputError, match="row 70 has more than two|raise it to 51"):
        maskforge.matrix(weight, 64, **PROMISES[kind]).linear(weight[:1])


def test_flags_and_manifests_make_the_same_promise(command, tmp_path):
    np.save(tmp_path / "w.npy", prune(torch.randn(256, 256), "two_of_four").half().numpy())
    manifest = tmp_path / "layers.json"
    manifest.write_text(
        json.dumps({"layers": [{"file": "w.npy", "block": 64, "two_of_four": True}]})
    )
    flags = "--batch", 16, "--arch", "sm_80", "--family", "fine_mma"
    source = command("emit", tmp_path / "w.npy", "--block", 64, "--two-of-four", *flags).stdout
    assert '"layout":"two_of_four"' in source
    assert command("emit", manifest, *flags).stdout == source


@needs_gpu
@each_kind
def test_gpu_layers_skip_the_zeros_without_tuning(kind):
    model = pruned_model(kind, 8192, 4096, device="cuda")
    weight = model[0].weight.detach().clone()
    maskforge.configure(batches=[1, 16] if kind == "bitmap" else [])
    mft.sparsify(model)
    assert {each.layout for each in model[0].freeze().kernels} == {kind}
    for batch in (1, 100, 1000):
        assert_computes(model[0], weight, batch)
