import copy

import pytest
import torch
from pruning_support import (
    Residual,
    assert_same_state,
    error,
    tiny,
    token_calls,
    uneven,
    vector_calls,
)

import maskforge.torch as mft
from maskforge import Error, InputError


def pair(**options):
    teacher = uneven(Residual())
    model = copy.deepcopy(teacher)
    mft.sparsify(model, 16, **options)
    return model, teacher


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_lowers_the_error_and_keeps_the_masks_and_the_zeros_of_two_of_four(dtype):
    model, teacher = (each.to(dtype) for each in pair(density=0.75, pattern="2:4"))
    *calls, x = (each.to(dtype) for each in vector_calls(5, 32))
    zeros, before = model.fc1.to_dense() == 0, copy.deepcopy(teacher)
    result = mft.distill(model, teacher, calls, steps=100, learning_rate=0.02, held_out=x)
    assert result.steps == 100 and result.after.output_error < 0.7 * result.before.output_error
    assert error(model, teacher, x) == pytest.approx(result.after.output_error, rel=0.02)
    assert not model.fc1.to_dense()[zeros].any()
    assert_same_state(teacher, before)
    assert all(each.grad is None and each.requires_grad for each in model.parameters())


def test_gradual_pruning_reaches_the_density():
    (model, teacher), (*calls, x) = pair(density=1.0), vector_calls(5, 32)
    mft.distill(model, teacher, calls, steps=100, density=0.5, learning_rate=0.02)
    assert [(each.mask.density, each.capacity) for each in model.children()] == [(0.5, 4)] * 2
    plain = copy.deepcopy(teacher)
    mft.sparsify(plain, 16, 0.5)
    assert error(model, teacher, x) < 0.7 * error(plain, teacher, x)


def test_a_language_model_nears_its_teacher_and_only_its_sparse_layers_change():
    teacher, calls = tiny("gpt2", n_inner=64), token_calls(6, 2, 16)
    model = copy.deepcopy(teacher)
    mft.sparsify(model, 16, 0.5, include="*.mlp")
    result = mft.distill(model, teacher, calls, learning_rate=0.05)
    assert result.steps == 15 and result.after.output_error < 0.9 * result.before.output_error
    assert_same_state(model.transformer.h[0].attn, teacher.transformer.h[0].attn)
    assert "After." in str(result)


def test_a_budget_of_time_ends_it_with_the_density_reached():
    model, teacher = pair(density=1.0)
    assert mft.distill(model, teacher, vector_calls(2, 32), seconds=1e-9, density=0.5).steps == 1
    assert model.fc1.mask.density == 0.5


def test_training_that_does_harm_is_undone():
    model, teacher = pair(density=0.5)
    before = copy.deepcopy(model)
    result = mft.distill(model, teacher, vector_calls(2, 32), learning_rate=100)
    assert result.is_undone and "undone" in str(result)
    assert_same_state(model, before)


def test_a_run_that_diverges_says_what_became_of_the_model():
    model, teacher = pair(density=0.5)
    with pytest.warns(RuntimeWarning, match="stopped in step"), pytest.raises(Error, match="lower"):
        mft.distill(model, teacher, vector_calls(2, 32), learning_rate=1e30)


def test_bad_arguments_are_refused_and_change_nothing():
    (model, teacher), calls = pair(density=0.5), vector_calls(2, 32)
    before = copy.deepcopy(model)
    for arguments, options, message in [
        ((teacher, teacher, calls), {}, "call sparsify"),
        ((model, model, calls), {}, "copy the model"),
        ((model, torch.nn.Linear(32, 8), calls), {}, "the teacher's is"),
        ((model, teacher, []), {}, "calls is empty"),
        ((model, teacher, calls), {"steps": 0}, "steps"),
        ((model, teacher, calls), {"seconds": -1}, "must be positive"),
        ((model, teacher, calls), {"density": 2}, "from 0 to 1"),
    ]:
        with pytest.raises(InputError, match=message):
            mft.distill(*arguments, **options)
    assert_same_state(model, before)
