"""The examples compare their results with dense models themselves. Some download a model."""

import runpy
from pathlib import Path

import pytest
import torch

import maskforge.torch as mft


def run(name):
    return runpy.run_path(str(Path(__file__).parents[2] / "docs" / "examples" / f"{name}.py"))


def test_distilbert(capsys):
    example = run("distilbert_sentiment")
    assert len(example["report"].converted) == 12
    output = capsys.readouterr().out
    assert "POSITIVE: A warm" in output and "NEGATIVE: Two dull" in output


def test_gpt2():
    example = run("gpt2_generation")
    model, report = example["model"], example["report"]
    assert len(report.converted) == 24 and "tied" in report.skipped["lm_head"]
    assert model.lm_head.weight is model.transformer.wte.weight
    mft.densify(model)
    assert repr(model) == repr(example["masked"])
    for got, wanted in zip(model.parameters(), example["masked"].parameters(), strict=True):
        assert torch.equal(got, wanted)


def test_resnet18(tmp_path):
    example = run("resnet18")
    model, report, images = example["model"], example["report"], example["images"]
    assert len(report.converted) == len(report.folded) == 19
    pytest.importorskip("transformers", "5.17")
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path).to(images.device)
    mft.densify(loaded)
    torch.testing.assert_close(loaded(images).logits, model(images).logits, rtol=1e-4, atol=1e-4)


def test_image_generation():
    example = run("image_generation")
    assert example["share"] > 0.6 and example["kinds"] >= 10


def test_lstm():
    example = run("small_world_lstm")
    assert example["accuracy"] > 0.95
    assert example["model"].recurrent.mask.density < 0.2


def test_recommender():
    example = run("recommender")
    assert example["accuracy"] > 0.95
    assert (example["layer"].mask.block, example["layer"].mask.density) == ((10, 10), 0.1)
    assert {0, 7} <= set(example["fields"])


def test_mixture_of_experts():
    assert run("mixture_of_experts")["explained"] > 0.8


def test_gpt2_attention():
    pytest.importorskip("transformers", "5.17")
    example = run("gpt2_attention")
    sparse, masked, dense = (example[name].logits for name in ("sparse", "masked", "dense"))
    assert (sparse - dense).abs().max() > 10 * (sparse - masked).abs().max()
    assert example["sparse"].loss < 1.5 * example["dense"].loss
