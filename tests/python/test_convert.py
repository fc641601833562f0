import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils._python_dispatch import TorchDispatchMode

import maskforge
import maskforge.torch as mft
from maskforge import InputError, patterns
from maskforge.torch import BlockSparseLinear
from support import dense_twin, elements, mlp


def test_the_blocks_of_the_largest_norm_stay():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    with torch.no_grad():
        model[0].weight.copy_(torch.kron(torch.tensor([[1.0, -4], [3, 2]]), torch.ones(2, 2)))
        model[1].weight.copy_(torch.kron(torch.tensor([[9.0, 8], [0, 7]]), torch.ones(2, 2)))
    together = copy.deepcopy(model)
    mft.sparsify(model, 2, 0.5)
    assert [each.mask.to_grid().tolist() for each in model] == [[[0, 1], [1, 0]], [[1, 1], [0, 0]]]
    report = mft.sparsify(together, 2, 0.5, scope="global")
    assert [mask.blocks for mask in report.converted.values()] == [1, 3]


@pytest.mark.parametrize("block", [None, (4, 8)])
def test_existing_zeros_are_dropped_and_densify_undoes_it(block):
    model = mlp(32, 24, 32, 8).eval()
    mask = patterns.uniform((24, 32), (4, 8), 0.4)
    model[0].weight.data *= elements(mask)
    model[0].bias.requires_grad_(False)
    model[4].weight.data.zero_()
    before, x = copy.deepcopy(model), torch.randn(3, 32)

    report = mft.sparsify(model, block)
    assert report.converted == {"0": mask}
    assert str(report).splitlines() == [
        "Layers  Shape  Block  Stored  Norm kept",
        "0       24x32    4x8   41.7%     100.0%",
        "2 skipped: it is dense: 100.0% of its values are not zero",
        "4 skipped: it has no value but zero",
        "1 converted, 2 skipped; 75.9% of 1,856 parameters are left",
    ]
    torch.testing.assert_close(model[:3](x), before[:3](x))

    mft.densify(model)
    assert repr(model) == repr(before) and not model[0].training
    assert model[0].weight.requires_grad and not model[0].bias.requires_grad
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)


def test_tied_layers_stay_tied_through_every_change():
    first, second = nn.Linear(16, 16), nn.Linear(16, 16)
    second.weight = first.weight
    model = nn.Sequential(first, nn.Tanh(), second, first)
    assert list(mft.sparsify(model, 4, 0.5).converted) == ["0", "2", "3"]
    model = copy.deepcopy(model).double()
    assert model[0] is model[3] and model[0].weight is model[2].weight

    x = torch.randn(3, 16, dtype=torch.float64)
    model(x)
    model[2].set_mask(patterns.uniform((16, 16), 4, 0.4))
    twin = dense_twin(model)
    assert twin[0] is twin[3] and twin[0].weight is twin[2].weight
    for each in (model, twin):
        each(x).square().sum().backward()
    wanted = BlockSparseLinear.from_dense(twin[0].weight.grad, model[0].mask)
    torch.testing.assert_close(model[0].weight.grad[model[0].slots], wanted.weight)
    mft.freeze(model)
    torch.testing.assert_close(model(x), twin(x))


def test_what_cannot_be_swapped_is_reported():
    names = ["head", "hooked", "pruned", "left", "kept"]
    model = nn.ModuleDict({name: nn.Linear(16, 16) for name in names})
    model.update({"embedding": nn.Embedding(16, 16), "narrow": nn.Linear(16, 2)})
    model.update({"attention": nn.MultiheadAttention(16, 2), "part": mlp(16, 16)})
    model.head.weight = model.embedding.weight
    model.hooked.register_forward_hook(lambda *_: None)
    prune.l1_unstructured(model.pruned, "weight", 0.5)

    report = mft.sparsify(model, 4, 0.5, exclude=["le*", "part"])
    assert list(report.converted) == [
        "kept",
        *(f"attention.{x}_proj" for x in ["q", "k", "v", "out"]),
    ]
    assert model.head.weight is model.embedding.weight
    reasons = {
        "head": "tied to embedding.weight",
        "hooked": "hooks",
        "pruned": "prune.remove",
        "left": "excluded",
        "narrow": "narrower",
        "part.0": "excluded",
    }
    assert report.skipped.keys() == reasons.keys()
    assert all(reason in report.skipped[name] for name, reason in reasons.items())


def test_pytorchs_transformer_leaves_its_fast_path():
    block = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model = nn.TransformerEncoder(block, 1).eval()
    assert len(mft.sparsify(model, 4, 0.5).converted) == 6
    twin, x = dense_twin(model), torch.randn(2, 3, 16)
    assert twin.layers[0].activation_relu_or_gelu == 1
    with torch.no_grad():
        torch.testing.assert_close(model(x), twin(x))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"density": 1.5}, "from 0 to 1"),
        ({"density": 0.5, "scope": "all"}, "unknown scope"),
        ({"masks": {"0": patterns.uniform((8, 8), 4, 1), "9": None}}, "no such dense layer"),
        ({"masks": {"0": patterns.uniform((8, 9), 4, 1)}}, "but got"),
        ({"masks": {}, "block": 4}, "either"),
    ],
)
def test_bad_input_changes_nothing(arguments, message):
    model = mlp(8, 8)
    with pytest.raises(InputError, match=message):
        mft.sparsify(model, **arguments)
    assert type(model[0]) is nn.Linear


def test_tune_serves_training_and_then_inference(tmp_path, capsys):
    maskforge.configure(database=tmp_path / "k.db", on_miss="fail", batches=[])
    model = nn.Sequential(nn.Linear(16, 24), nn.BatchNorm1d(24))
    mft.sparsify(model, 4, 0.5)
    x = torch.randn(6, 16, requires_grad=True)

    def run():
        with torch.autocast("cpu", torch.bfloat16):
            return model[0](x)

    with torch.autocast("cpu", torch.bfloat16):
        results = mft.tune(model, {"input": x}, effort="quick", budget=3)
    products = ["forward", "input_gradient", "weight_gradient"]
    assert [(r.name, r.product, r.batch) for r in results] == [("0", p, 8) for p in products]
    assert "3/3" in capsys.readouterr().err
    assert model.training and model[1].num_batches_tracked == 0
    run().sum().backward()
    assert [(k.origin, k.dtype) for k in model[0].kernels] == [("tuned", "bf16")] * 3

    wanted = dense_twin(model)(x)
    mft.tune(model, [x, (x[:1],)], freeze=True, effort="quick", budget=2, progress=False)
    assert capsys.readouterr().err == ""
    assert model[0].frozen and [kernel.batch for kernel in model[0].kernels] == [1, 8]
    torch.testing.assert_close(model(x), wanted)


@pytest.mark.parametrize(
    "attach",
    [
        lambda layer: layer.register_full_backward_pre_hook(lambda *_: None),
        lambda layer: layer.register_state_dict_pre_hook(lambda *_: None),
        lambda layer: layer.weight.register_hook(lambda _: None),
        lambda layer: layer.weight.register_post_accumulate_grad_hook(lambda _: None),
    ],
)
def test_no_hook_is_lost(attach):
    model = mlp(8, 8, 8)
    attach(model[0])
    assert "hooks" in mft.sparsify(model, 4, 0.5).skipped["0"]
    attach(model[2])
    with pytest.raises(InputError, match="2 has hooks"):
        mft.densify(model)


@pytest.mark.parametrize("argument", ["include", "exclude"])
def test_a_pattern_that_names_nothing_is_refused(argument):
    model = nn.ModuleDict({"body": nn.ModuleDict({"head": nn.Linear(8, 8)})})
    with pytest.raises(InputError, match=r"did you mean '\*.head'"):
        mft.sparsify(model, 4, 0.5, **{argument: ["body", "head"]})
    assert type(model.body.head) is nn.Linear


def test_routers_and_adapters_stay_dense_unless_they_are_named():
    def layers(*names):
        return nn.ModuleDict({name: nn.Linear(8, 8) for name in names})

    model = nn.ModuleDict(
        {
            "ours": mft.MoE(8, 8, 8, 2),
            "moe": layers("gate", "experts"),
            "mlp": layers("gate", "flora"),
            "q": nn.ModuleDict({"lora_A": layers("default")}),
        }
    )
    report = mft.sparsify(model, 4, 0.5)
    assert list(report.skipped) == ["ours.router", "moe.gate", "q.lora_A.default"]
    assert list(mft.sparsify(model, 4, 0.5, include="*.router").converted) == ["ours.router"]


@pytest.mark.parametrize("density", [0.25, None])
def test_no_copy_of_a_whole_matrix_is_made(density):
    sizes = []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **(options or {}))
            if isinstance(result, torch.Tensor) and not function.is_view and not result.is_meta:
                sizes.append(result.nbytes)
            return result

    model = mlp(2050, 2050, dtype=torch.bfloat16)
    model[0].weight.data[:, 512:] = 0
    with Sizes():
        mft.sparsify(model, 32, density)
    assert max(sizes) == model[0].weight.nbytes < 0.3 * 2050**2 * 2
