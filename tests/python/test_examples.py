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

    model, tokens = example["model"], example["tokens"]
    tolerance = 0.05 if model.dtype == torch.float16 else 1e-4

    def generated(ids, **options):
        options |= {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
        output = model.generate(ids, do_sample=False, disable_compile=True, **options)
        return torch.stack(output.logits)[:, -1].float().softmax(-1)

    ids, shown = tokens[:, :100].repeat(2, 1), torch.ones_like(tokens[:, :100]).repeat(2, 1)
    shown[1, :21] = 0
    alone = generated(ids[:1, 21:], attention_mask=shown[:1, 21:])
    for cache in ("dynamic", "static"):
        padded = generated(ids, attention_mask=shown, cache_implementation=cache)
        torch.testing.assert_close(padded, alone, rtol=0, atol=tolerance)
    with torch.no_grad():
        right = model(ids, attention_mask=shown.flip(1)).logits[1, :79]
        later = model(ids[:1, 70:79], past_key_values=model(ids[:1, :70]).past_key_values).logits[0]
    for got, wanted in ((right, masked[0, :79]), (later, masked[0, 70:79])):
        torch.testing.assert_close(
            got.float().softmax(-1), wanted.float().softmax(-1), rtol=0, atol=tolerance
        )
    with pytest.raises(ValueError, match="causal mask with padding"):
        model(ids[:1], attention_mask=torch.ones(1, 1, 100, 100, device=ids.device).triu().bool())
