"""Files that run in another process: AOTInductor's packages, and ONNX."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import maskforge.torch as mft
from maskforge import patterns
from support import mlp, on_each_device

MASK = patterns.uniform((32, 32), 16, 0.5)
X = torch.randn(8, 32, generator=torch.Generator().manual_seed(0))
slow = pytest.mark.skipif(
    not os.environ.get("MASKFORGE_TEST_SLOW"), reason="it compiles C++; set MASKFORGE_TEST_SLOW=1"
)


def new_model(device="cpu", with_experts=True):
    """With a layer whose blocks are out of order, a frozen one and a quantized one."""
    model = mlp(32, 32, 32, 32).to(device)
    mft.sparsify(model, masks=dict.fromkeys("024", MASK))
    model[0].set_capacity(3)
    model[0].set_mask(patterns.uniform((32, 32), 16, 0.75, seed=4))
    model[0].reset_parameters()
    model[2].freeze()
    mft.quantize(model, "int4", group=16, zero_points=True, include="4")
    if with_experts:
        model.append(mft.MoE(32, 32, 2, 2, bias=True, down_masks=[MASK] * 2, device=device))
        # The second has a lone expert, whose rows fill no whole block.
        for experts, kind in ((3, "int4"), (1, "int8")):
            masks = [patterns.uniform((32, 48), (24, 16), 0.7)] * experts
            moe = mft.MoE(32, 48, experts, 1, bias=True, down_masks=masks, device=device)
            mft.quantize(moe, kind, group=16, zero_points=experts == 1)
            model.append(moe)
    return model.eval()


def in_new_process(load, file, x):
    torch.save(x, file.with_suffix(".pt"))
    code = (
        "import sys, torch, maskforge.torch; maskforge.configure(batches=[32]); "
        f"torch.save({load}(torch.load(sys.argv[2])), sys.argv[2])"
    )
    subprocess.run([sys.executable, "-c", code, file, file.with_suffix(".pt")], check=True)
    return torch.load(file.with_suffix(".pt"))


def test_a_model_is_exported_beside_its_like():
    models = [new_model(), new_model()]
    for model in models:
        torch.testing.assert_close(torch.export.export(model, (X,)).module()(X), model(X))


def test_onnx_gets_the_dense_equivalent(tmp_path):
    pytest.importorskip("onnxscript")
    runtime = pytest.importorskip("onnxruntime")
    model, file = new_model(with_experts=False), tmp_path / "model.onnx"
    with pytest.warns(UserWarning, match="dense equivalent"):
        torch.onnx.export(model, (X,), file, dynamo=True, verbose=False)
    (got,) = runtime.InferenceSession(file).run(None, {"input": X.numpy()})
    torch.testing.assert_close(torch.from_numpy(got), model(X))


@pytest.fixture(scope="module")
def run_package(tmp_path_factory):
    folder, source = tmp_path_factory.mktemp("libtorch"), Path(__file__).parents[3] / "libtorch"
    prefixes = f"{Path(torch.__file__).parent};{os.environ['MASKFORGE_BUILD_DIR']}"
    subprocess.run(
        ["cmake", "-S", source, "-B", folder, f"-DCMAKE_PREFIX_PATH={prefixes}"], check=True
    )
    subprocess.run(["cmake", "--build", folder, "--target", "run_package"], check=True)
    return folder / "run_package"


def package(model, x, file):
    program = torch.export.export(model, (x,))
    return torch._inductor.aoti_compile_and_package(program, package_path=str(file))


@slow
@on_each_device
def test_a_package_runs_in_a_new_process(tmp_path, device):
    model, x, file = new_model(device), X.to(device), tmp_path / "model.pt2"
    with torch.no_grad():
        package(model, x, file)
        got = in_new_process("torch._inductor.aoti_load_package(sys.argv[1])", file, x)
        torch.testing.assert_close(got, model(x))


@slow
@on_each_device
@pytest.mark.parametrize("with_gradients", [False, True])
def test_a_package_runs_without_python(tmp_path, run_package, device, with_gradients):
    model, x = new_model(device), X.to(device)
    with torch.set_grad_enabled(with_gradients):
        file = package(model, x, tmp_path / "model.pt2")
    numbers = " ".join(map(str, X.flatten().tolist()))
    arguments = [run_package, file, *map(str, X.shape), device]
    printed = subprocess.run(
        arguments, input=numbers, stdout=subprocess.PIPE, text=True, check=True
    )
    got = torch.tensor([*map(float, printed.stdout.split())], device=device)
    torch.testing.assert_close(got.view_as(x), model(x))
