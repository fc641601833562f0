"""A mask goes wherever its values go: into optimisers, averages, checkpoints and exports."""

import copy
import io
import subprocess
import sys
import threading
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.autograd import forward_ad
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.checkpoint import checkpoint

import maskforge
import maskforge.torch as mft
from maskforge import InputError, Mask, patterns
from maskforge.torch import BlockSparseLinear
from support import OTHER, RAGGED, dense_of, elements, mlp, on_each_device

ENDS = torch.tensor([2, 5], dtype=torch.int32)
PARTS = ("model", "optimizer")


def trained(kind=torch.optim.Adam, device="cpu", **options):
    layer = BlockSparseLinear(RAGGED, False, device=device)
    optimizer = kind(layer.parameters(), **options)
    step(layer, optimizer)
    return layer, optimizer


def step(layer, optimizer, seed=0):
    x = torch.randn(4, 27, generator=torch.Generator().manual_seed(seed))
    optimizer.zero_grad()
    layer(x.to(layer.weight)).square().sum().backward()
    optimizer.step()


def momentum(layer, optimizer):
    return dense_of(layer, optimizer.state[layer.weight]["momentum_buffer"])


def test_surviving_blocks_keep_their_slots_and_new_ones_take_spare_slots_first():
    layer = BlockSparseLinear(Mask.from_grid([[0, 1, 1, 0]], 2), capacity=3)
    layer.set_mask(Mask.from_grid([[1, 0, 1, 0]], 2))
    assert layer.slots.tolist() == [2, 1]
    assert layer.weight_columns.tolist() == [-1, -4, -2]
    before = layer.to_dense()
    layer.set_capacity(3)
    assert layer.slots.tolist() == [0, 1] and layer.weight_columns.tolist() == [0, 2, 0]
    assert torch.equal(layer.to_dense(), before)


@pytest.mark.parametrize("change", ["set_mask", "load", "copy", "capacity", "freeze"])
def test_momentum_stays_with_its_blocks_though_no_optimiser_is_named(change):
    layer, optimizer = trained(torch.optim.SGD, lr=0, momentum=1)
    wanted = momentum(layer, optimizer) * elements(OTHER)
    state = BlockSparseLinear(OTHER, False).state_dict()
    if change == "load":
        layer.load_state_dict(state)
    elif change == "copy":
        for own, new in zip(layer.state_dict().values(), state.values(), strict=True):
            own.copy_(new)
    else:
        layer.set_mask(OTHER)
    if change == "capacity":
        layer.set_capacity(20)
    if change == "freeze":
        layer.freeze().unfreeze()
    layer.weight.grad = torch.zeros_like(layer.weight)
    optimizer.step()
    assert layer.mask == OTHER and torch.equal(momentum(layer, optimizer), wanted)


def test_a_wrapper_and_its_optimiser_move_their_state_once():
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, inner):
            self.inner, self.state, self.param_groups = inner, inner.state, inner.param_groups

    layer, optimizer = trained(torch.optim.SGD, lr=0, momentum=1)
    wrapper, wanted = Wrapper(optimizer), momentum(layer, optimizer) * elements(OTHER)
    layer.set_mask(OTHER, wrapper)
    layer.set_capacity()
    assert torch.equal(momentum(layer, optimizer), wanted)


def test_state_that_is_not_by_block_allows_pruning_but_no_growth():
    layer, optimizer = trained()
    optimizer.state[layer.weight]["scales"] = torch.ones(3)
    mft.prune(layer, 0.25)
    mask = layer.mask
    with pytest.raises(InputError, match="state of Adam"):
        layer.set_mask(OTHER)
    assert layer.mask == mask and mask.blocks == 6


def test_state_that_was_saved_with_the_blocks_in_another_order_is_refused():
    layer, optimizer = trained()
    layer.set_mask(OTHER)
    state = copy.deepcopy(optimizer.state_dict())
    resumed = BlockSparseLinear(RAGGED, False)
    resumed.load_state_dict(layer.freeze().state_dict())
    optimizer = torch.optim.Adam(resumed.parameters())
    optimizer.load_state_dict(state)
    with pytest.raises(InputError, match="at the same time"):
        step(resumed, optimizer)


@pytest.mark.parametrize("swap", ["sparsify", "load", "densify"])
@pytest.mark.parametrize("has_stepped", [False, True])
def test_an_optimiser_from_before_the_swap_is_refused(swap, has_stepped, tmp_path):
    model, sparse = mlp(27, 8), mlp(27, 8)
    mft.sparsify(sparse, 4, 0.5)
    mft.save(sparse, tmp_path / "m.safetensors")
    model = sparse if swap == "densify" else model
    optimizer = torch.optim.Adam(model.parameters())
    if has_stepped:
        model(torch.randn(27)).sum().backward()
        optimizer.step()
    arguments = {"sparsify": (4, 0.5), "load": (tmp_path / "m.safetensors",), "densify": ()}
    getattr(mft, swap)(model, *arguments[swap])
    model(torch.randn(27)).sum().backward()
    with pytest.raises(InputError, match="make the optimiser anew"):
        optimizer.step()
    torch.optim.Adam(model.parameters()).step()


@on_each_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("decay", [0.5, 0.9999])
@pytest.mark.parametrize("use_buffers", [False, True])
def test_an_average_follows_new_masks_block_by_block(device, dtype, decay, use_buffers):
    layer = BlockSparseLinear(RAGGED, False, device=device, dtype=dtype)
    average = AveragedModel(layer, None, None, get_ema_multi_avg_fn(decay), use_buffers)
    average.update_parameters(layer)
    wanted = layer.to_dense().detach()
    for mask in (RAGGED, OTHER, OTHER, RAGGED):
        layer.set_mask(mask)
        with torch.no_grad():
            layer.weight += 0.25
        average.update_parameters(layer)
        wanted = wanted.lerp(layer.to_dense().detach(), 1 - decay) * elements(mask, device)
    assert average.module.mask == RAGGED
    error = (average.module.to_dense() - wanted).abs().max()
    assert error <= 4 * torch.finfo(dtype).eps


@pytest.mark.parametrize("use", ["teacher", "scaled", "trained"])
def test_a_copy_that_is_no_average_keeps_its_mask(use):
    layer = BlockSparseLinear(RAGGED, False)
    other, wanted = copy.deepcopy(layer), layer.to_dense().detach()
    layer.set_mask(OTHER)
    if use == "teacher":
        torch.save(other.state_dict(), io.BytesIO())
    elif use == "scaled":
        other.weight.data *= 0.5
        wanted *= 0.5
    else:
        step(other, torch.optim.SGD(other.parameters(), 1e-3))
        wanted -= 1e-3 * dense_of(other, other.weight.grad)
    layer(torch.randn(27))
    assert other.mask == RAGGED
    torch.testing.assert_close(other.to_dense(), wanted)


def make(kind, seed, masks=(RAGGED, OTHER)):
    """A module, and its arguments."""
    torch.manual_seed(seed)
    x = torch.randn(5, 27, generator=torch.Generator().manual_seed(9))
    if kind == "experts":
        return mft.GroupedLinear(masks, masks[::-1]), (x, ENDS)
    if kind == "quantized":
        weight = torch.randn(22, 27)
        return mft.QuantizedLinear.from_dense(weight, masks[0], quantization="int8"), (x,)
    if kind == "gated":
        layer = mft.GatedLinear(*masks)
        return layer.both.freeze() and layer, (x,)
    layer = BlockSparseLinear(masks[1])
    layer.set_mask(masks[0])
    layer.reset_parameters()
    return layer.freeze() if kind == "frozen" else layer, (x,)


KINDS = ["linear", "frozen", "gated", "experts", "quantized"]


@pytest.fixture
def quiet_checkpoints():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is")
        yield


@pytest.mark.parametrize("kind", KINDS)
def test_a_distributed_checkpoint_loads_in_place(kind, tmp_path, quiet_checkpoints):
    (saved, arguments), (same, _) = make(kind, 0), make(kind, 1)
    other, _ = make(kind, 2, (OTHER, RAGGED))
    dcp.save(saved.state_dict(), checkpoint_id=tmp_path)
    with torch.no_grad():
        for each in (same, other):
            each(*arguments)
            dcp.load(each.state_dict(), checkpoint_id=tmp_path)
        torch.testing.assert_close(same(*arguments), saved(*arguments))
        if kind in ("experts", "quantized"):
            with pytest.raises(InputError, match="another mask"):
                other(*arguments)
        else:
            torch.testing.assert_close(other(*arguments), saved(*arguments))


@pytest.mark.parametrize("in_place", [False, True])
def test_training_resumes_from_a_distributed_checkpoint(in_place, tmp_path, quiet_checkpoints):
    runs = [trained(lr=0.1), trained(lr=0.1)]
    runs[0][0].set_mask(OTHER)
    step(*runs[0], seed=1)
    dcp.save(dict(zip(PARTS, get_state_dict(*runs[0]), strict=True)), checkpoint_id=tmp_path)
    model_state, optimizer_state = get_state_dict(*runs[1])
    dcp.load({"model": model_state, "optimizer": optimizer_state}, checkpoint_id=tmp_path)
    if not in_place:
        set_state_dict(*runs[1], model_state_dict=model_state, optim_state_dict=optimizer_state)
    for run in runs:
        step(*run, seed=2)
    assert torch.equal(runs[0][0].to_dense(), runs[1][0].to_dense())


def test_a_run_rolls_back_to_a_distributed_checkpoint_in_bsr_order(tmp_path, quiet_checkpoints):
    run = trained(lr=0.1)
    twin = copy.deepcopy(run)
    dcp.save(dict(zip(PARTS, get_state_dict(*run), strict=True)), checkpoint_id=tmp_path)
    run[0].set_mask(OTHER)
    step(*run, seed=1)
    model_state, optimizer_state = get_state_dict(*run)
    dcp.load({"model": model_state, "optimizer": optimizer_state}, checkpoint_id=tmp_path)
    set_state_dict(*run, model_state_dict=model_state, optim_state_dict=optimizer_state)
    for each in (run, twin):
        step(*each, seed=2)
    assert torch.equal(run[0].to_dense(), twin[0].to_dense())


def test_state_from_before_the_first_change_is_refused_beside_a_later_model():
    layer, optimizer = trained()
    state = copy.deepcopy(optimizer.state_dict())
    layer.set_mask(OTHER)
    resumed = copy.deepcopy(layer)
    optimizer = torch.optim.Adam(resumed.parameters())
    optimizer.load_state_dict(state)
    with pytest.raises(InputError, match="at the same time"):
        step(resumed, optimizer)


@pytest.mark.parametrize(
    ("kind", "key", "options"),
    [
        (torch.optim.Rprop, "step_size", {"lr": 0.25}),
        (torch.optim.Adagrad, "sum", {"initial_accumulator_value": 0.25}),
    ],
)
def test_new_blocks_get_the_state_that_the_optimiser_starts_with(kind, key, options):
    layer, optimizer = trained(kind, **options)
    layer.set_mask(OTHER)
    is_new = elements(OTHER).bool() & ~elements(RAGGED).bool()
    assert dense_of(layer, optimizer.state[layer.weight][key])[is_new].unique().tolist() == [0.25]


def test_each_round_of_training_may_have_a_thread_of_its_own():
    (layer, optimizer), done = trained(), []

    def run(mask):
        for _ in range(3):
            step(layer, optimizer)
        layer.set_mask(mask)
        done.append(mask)

    for mask in [OTHER, RAGGED] * 2:
        thread = threading.Thread(target=run, args=[mask])
        thread.start()
        thread.join()
    assert done == [OTHER, RAGGED] * 2


def test_training_goes_on_after_freezing_in_inference_mode():
    run = trained()
    twin = copy.deepcopy(run)
    with torch.inference_mode():
        run[0].freeze().unfreeze()
    for each in (run, twin):
        step(*each, seed=1)
    assert torch.equal(run[0].to_dense(), twin[0].to_dense())


def test_the_group_lasso_leaves_out_what_lies_past_a_ragged_edge():
    layer = BlockSparseLinear(RAGGED, False)
    for mask in (RAGGED, OTHER):
        layer.set_mask(mask)
        nn.init.normal_(layer.weight)
        blocks = BlockSparseLinear.from_dense(layer.to_dense(), mask).weight
        torch.testing.assert_close(mft.group_lasso(layer), blocks.norm(dim=(1, 2)).sum())


def test_buffers_that_hold_no_mask_are_refused_until_one_is_loaded():
    layer = BlockSparseLinear(RAGGED)
    state, x = copy.deepcopy(layer.state_dict()), torch.randn(27)
    wanted = layer(x)
    layer.weight_columns.data *= 2
    for _ in range(2):
        with pytest.raises(InputError, match="no mask of this layer"):
            layer(x)
    layer.load_state_dict(state)
    assert torch.equal(layer(x), wanted)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("compiled", [False, True])
def test_a_functional_call_takes_the_mask_that_it_is_given(kind, compiled):
    if compiled and torch.__version__ < "2.5":
        pytest.skip("PyTorch 2.4 cannot compile functional_call")
    (layer, arguments), (other, _) = make(kind, 0), make(kind, 1, (OTHER, RAGGED))
    before = layer(*arguments)

    def call(state):
        return torch.func.functional_call(layer, state, arguments)

    run = torch.compile(call, fullgraph=True, backend="aot_eager") if compiled else call
    torch.testing.assert_close(run(copy.deepcopy(other.state_dict())), other(*arguments))
    assert torch.equal(layer(*arguments), before)


def test_assigned_buffers_become_the_layers_mask():
    (layer, [x]), (other, _) = make("linear", 0), make("linear", 1, (OTHER, RAGGED))
    for name, tensor in copy.deepcopy(other.state_dict(keep_vars=True)).items():
        setattr(layer, name, tensor)
    assert layer.mask == OTHER and torch.equal(layer(x), other(x))
    torch.testing.assert_close(layer.double().freeze()(x.double()).float(), other(x))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_runs_in_a_process_with_other_models(tmp_path, strict):
    for kind in KINDS:
        layer, arguments = make(kind, 0)
        program = torch.export.export(layer, arguments, strict=strict)
        torch.testing.assert_close(program.module()(*arguments), layer(*arguments))
        torch.export.save(program, tmp_path / f"{kind}.pt2")
        torch.save(layer(*arguments).detach(), tmp_path / f"{kind}.pt")
    code = f"""if True:
        import sys, torch, maskforge
        from tracking.test_masks_travel import KINDS, OTHER, RAGGED, make
        maskforge.configure(batches=[32])
        for kind in KINDS:
            other, arguments = make(kind, 1, (OTHER, RAGGED))
            got = torch.export.load(f"{tmp_path}/{{kind}}.pt2").module()(*arguments)
            torch.testing.assert_close(got, torch.load(f"{tmp_path}/{{kind}}.pt"))"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_an_exported_program_follows_the_layer_that_it_shares():
    layer, arguments = make("linear", 0)
    program = torch.export.export(layer, arguments).module()
    for change in (lambda: layer.set_mask(OTHER), layer.freeze):
        change()
        torch.testing.assert_close(program(*arguments), layer(*arguments))


def recomputed(run, x):
    return checkpoint(run, x, use_reentrant=False)


def offloaded(run, x):
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
        return run(x)


@on_each_device
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    "way",
    [
        lambda run, x: run(x),
        offloaded,
        lambda run, x: checkpoint(run, x, use_reentrant=True),
        recomputed,
    ],
)
@pytest.mark.parametrize("in_place", [False, True])
def test_a_mask_cannot_change_between_forward_and_backward(device, compiled, way, in_place):
    if compiled and way is recomputed and torch.__version__ < "2.5":
        pytest.skip("PyTorch 2.4 cannot compile within a checkpoint")
    torch._dynamo.reset()
    layer = BlockSparseLinear(RAGGED, device=device)
    run = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    x = torch.randn(3, 27, device=device, requires_grad=True)
    y = way(run, x)
    if in_place:
        for name, tensor in BlockSparseLinear(OTHER).state_dict().items():
            getattr(layer, name).data.copy_(tensor)
    else:
        layer.set_mask(OTHER)
    with pytest.raises(RuntimeError, match="mask has changed|inplace operation"):
        y.sum().backward()
    way(run, x).sum().backward()
    torch.testing.assert_close(x.grad, layer.to_dense().sum(0).expand(3, 27))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("has_gradient", [False, True])
@pytest.mark.parametrize("exported", [False, True])
def test_a_tangent_is_never_dropped(kind, has_gradient, exported):
    layer, (x, *more) = make(kind, 0)
    run = torch.export.export(layer, (x, *more)).module() if exported else layer
    with forward_ad.dual_level(), torch.set_grad_enabled(has_gradient):
        with pytest.raises((maskforge.Error, NotImplementedError), match="forward.mode"):
            run(forward_ad.make_dual(x, x), *more)
        assert run(x, *more).isfinite().all()


@pytest.mark.parametrize("kind", KINDS)
def test_negated_views_are_resolved_and_integers_refused(kind):
    layer, (x, *more) = make(kind, 0)
    with torch.no_grad():
        assert torch.equal(layer(torch._neg_view(x), *more), layer(-x, *more))
        with torch.autocast("cpu"), pytest.raises(InputError, match="int64"):
            layer(x.long(), *more)


@pytest.mark.parametrize("part", [lambda weight: weight, lambda weight: weight.data])
def test_initialisers_take_the_stored_inputs_as_the_fan_in(part):
    mask = patterns.uniform((256, 512), 8, 0.25)
    for layer in (BlockSparseLinear(mask), mft.GroupedLinear([mask] * 2)):
        nn.init.kaiming_uniform_(part(layer.weight))
        assert 0.99 < layer.weight.abs().max() / (6 / 128) ** 0.5 <= 1
        nn.init.xavier_uniform_(part(layer.weight))
        assert 0.99 < layer.weight.abs().max() / (6 / (128 + 64)) ** 0.5 <= 1
    assert nn.init._calculate_fan_in_and_fan_out(layer.weight.clone()) == (64, 8192)


def test_spare_slots_count_for_nothing_whatever_they_hold():
    layer = BlockSparseLinear(Mask.from_grid([[1, 1, 1]], 2))
    layer.set_mask(Mask.from_grid([[0, 1, 1]], 2))
    mft.add_gates(layer)
    nn.init.ones_(layer.weight), nn.init.ones_(layer.weight_gates)
    assert mft.group_lasso(layer) == 4 and mft.gate_penalty(layer) == 2
    assert layer.to_dense()[0].tolist() == [0, 0, 1, 1, 1, 1]
