import random
import re
import runpy
import sys

import pytest
import torch
from pruning_support import VOCABULARY, tiny

from maskforge.prune import main
from maskforge.torch._calibration import _language_model, _layerwise
from maskforge.torch._calibration._text import calls_of, read_text, windows_of

WORDS = [f"w{number:02}" for number in range(VOCABULARY)]
TEXT = "\n".join(" ".join(random.Random(line).choices(WORDS[3:], k=20)) for line in range(40))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    import tokenizers
    import transformers

    folder = tmp_path_factory.mktemp("dense")
    words = tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, WORDS[0])
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "w01 $A", None, [("w01", 1)]
    )
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="w01")
    wrapped.save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"num_hidden_layers": 1, "intermediate_size": 32, "max_position_embeddings": 64}
    tiny("llama", tie_word_embeddings=True, **sizes).save_pretrained(folder)
    return folder


@pytest.fixture
def arguments(source, tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    flags = ["--block", "16", "--density", "0.5", "--window", "32", "--device", "cpu"]
    return [str(source), "--text", str(tmp_path / "text.txt"), "-o", str(tmp_path / "out"), *flags]


def test_from_a_folder_through_an_interruption_to_a_model_that_loads(
    arguments, tmp_path, monkeypatch, capsys
):
    transformers = pytest.importorskip("transformers", "5.17")

    import maskforge.transformers  # noqa: F401

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(_language_model, "_save", interrupt)
        assert main(arguments) == 130
    monkeypatch.setattr(_layerwise, "solve", None)  # every layer is finished
    monkeypatch.setattr(sys, "argv", ["prune", *arguments, "--distill", "0.01"])
    monkeypatch.delitem(sys.modules, "maskforge.prune")
    with pytest.raises(SystemExit, match="^0$"):
        runpy.run_module("maskforge.prune", run_name="__main__")
    printed, folder = capsys.readouterr().out, tmp_path / "out"
    figures = {
        title: (float(dense), float(pruned))
        for title, dense, pruned in re.findall(r"^(\w.*?) +([\d.]+) +([\d.]+)$", printed, re.M)
    }
    assert [*figures] == ["Perplexity", "Size, MB", "32 tokens, ms", "1 token, ms"]
    assert not (folder / ".progress").exists()

    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert model.model.layers[0].mlp.up_proj.mask.density == 0.5
    windows = windows_of(TEXT, transformers.AutoTokenizer.from_pretrained(folder), 32, 8, "text")
    assert windows.shape == (25, 32) and (windows[:, 0] == 1).all()
    measured = _language_model.perplexity(model, calls_of(windows[-3:]))
    assert measured == pytest.approx(figures["Perplexity"][1], abs=0.051)


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (b" \n", [], "is empty"),
        (b"w03 w04", [], "too short: it has 2 tokens"),
        (TEXT.encode("utf-16"), [], "not UTF-8"),
        (TEXT.encode("utf-16-le"), [], "zero bytes"),
        (TEXT.encode(), ["--held-out", "absent.txt"], "cannot read absent.txt"),
        (TEXT.encode(), ["--window", "65"], "takes 64 tokens"),
        (TEXT.encode(), ["--device", "abacus"], "cannot use the device"),
        (TEXT.encode(), ["-o", "."], "already holds text.txt"),
        (TEXT.encode(), ["-o", "text.txt"], "is no folder"),
        (TEXT.encode(), ["-o", "text.txt/out"], "cannot write"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused_before_any_work(
    content, flags, message, arguments, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("transformers.AutoModelForCausalLM.from_pretrained", None)
    (tmp_path / "text.txt").write_bytes(content)
    assert main([*arguments, *flags]) == 2
    assert message in capsys.readouterr().err
    assert [each.name for each in tmp_path.iterdir()] == ["text.txt"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--density", "0.5", "--include", "up_proj"], "did you mean '*.up_proj'"),
        (["--max-perplexity", "1.5"], "perplexity on the held-out text is already"),
    ],
)
def test_what_does_not_suit_the_model_is_refused_before_pruning(
    flags, message, arguments, tmp_path, capsys
):
    at = arguments.index("--density")
    assert main([*arguments[:at], *flags, *arguments[at + 2 :]]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_a_byte_order_mark_and_crlf_change_nothing(tmp_path):
    (tmp_path / "text.txt").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    assert read_text(tmp_path / "text.txt") == TEXT
