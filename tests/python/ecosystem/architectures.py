"""Tiny models of Hugging Face's architectures. Run with folders, it loads and runs each anew."""

import sys
from pathlib import Path

import torch
import transformers

SIZE, BLOCK, TOKENS = 32, 16, torch.arange(3, 15).view(2, 6)
TEXT = {
    "vocab_size": 48,
    "hidden_size": SIZE,
    "intermediate_size": SIZE,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
LLAMA = TEXT | {"num_key_value_heads": 2, "head_dim": 16}
ROUTED = LLAMA | {"num_experts_per_tok": 2}
SEQ2SEQ = TEXT | {
    "decoder_layers": 1,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": SIZE,
    "decoder_ffn_dim": SIZE,
}
IMAGE = TEXT | {"image_size": 8, "patch_size": 4}
LATENT = {"q_lora_rank": SIZE, "kv_lora_rank": 16, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16}

# By model type: the end of its Auto class's name, and its config.
ARCHITECTURES = {
    "llama": ("ForCausalLM", LLAMA),
    "qwen2": ("ForCausalLM", LLAMA),
    "qwen3": ("ForCausalLM", LLAMA),
    "gemma2": ("ForCausalLM", LLAMA),
    "phi3": ("ForCausalLM", LLAMA),
    "gpt2": ("ForCausalLM", TEXT | {"n_inner": SIZE}),
    "gpt_neox": ("ForCausalLM", TEXT),
    "opt": ("ForCausalLM", TEXT | {"ffn_dim": SIZE}),
    "falcon": ("ForCausalLM", TEXT | {"ffn_hidden_size": SIZE}),
    "bloom": ("ForCausalLM", TEXT),
    "mamba": ("ForCausalLM", TEXT | {"time_step_rank": SIZE, "expand": 1}),
    "mixtral": ("ForCausalLM", ROUTED | {"num_local_experts": 3}),
    "qwen3_moe": ("ForCausalLM", ROUTED | {"num_experts": 3, "moe_intermediate_size": SIZE}),
    "gpt_oss": ("ForCausalLM", ROUTED | {"num_local_experts": 3}),
    "llama4_text": ("ForCausalLM", LLAMA | {"num_local_experts": 3}),
    "deepseek_v3": (
        "ForCausalLM",
        ROUTED | LATENT | {"v_head_dim": 16, "first_k_dense_replace": 0, "n_routed_experts": 3,
                           "n_group": 1, "topk_group": 1, "moe_intermediate_size": SIZE},
    ),
    "bert": ("ForMaskedLM", TEXT),
    "modernbert": ("ForMaskedLM", TEXT),
    "t5": ("ForSeq2SeqLM", TEXT | {"d_kv": 16, "d_ff": SIZE, "num_decoder_layers": 1}),
    "bart": ("ForSeq2SeqLM", SEQ2SEQ),
    "marian": ("ForSeq2SeqLM", SEQ2SEQ | {"decoder_start_token_id": 0}),
    "vit": ("", IMAGE),
    "dinov2": ("", IMAGE | {"mlp_ratio": 1}),
    "siglip_vision_model": ("", IMAGE),
    "wavlm": (
        "",
        TEXT | {"conv_dim": [SIZE], "conv_stride": [4], "conv_kernel": [4],
                "num_conv_pos_embeddings": 4},
    ),
}  # fmt: skip


def auto_class(name):
    return getattr(transformers, f"AutoModel{ARCHITECTURES[name][0]}")


def new_model(name, seed=0, **changes):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(name, **ARCHITECTURES[name][1] | changes)
    return auto_class(name).from_config(config).eval()


def output(model):
    if model.main_input_name != "input_ids":
        shape = (2, 3, 8, 8) if model.main_input_name == "pixel_values" else (2, 24)
        x = torch.randn(shape, generator=torch.Generator().manual_seed(1))
        return torch.cat([each.flatten() for each in model(x.to(model.device)).to_tuple()])
    tokens = TOKENS.to(model.device)
    more = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    return model(tokens, **more).logits


def main(folders):
    import maskforge.transformers

    maskforge.configure(batches=[32])
    for folder in folders:
        model, problems = auto_class(folder.name).from_pretrained(folder, output_loading_info=True)
        assert not any(problems.values()), (folder, problems)
        with torch.no_grad():
            torch.save(output(model), folder / "output.pt")


if __name__ == "__main__":
    main([*map(Path, sys.argv[1:])])
