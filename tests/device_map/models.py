"""Small diffusers and transformers models, with inputs for each."""

import diffusers
import torch
import transformers

for library in (diffusers, transformers):
    library.utils.logging.set_verbosity_error()
    library.utils.logging.disable_progress_bar()

TOKENS = torch.tensor([[1, 5, 7, 9]])
_BLOCKS = {"sample_size": 8, "block_out_channels": (8, 8), "norm_num_groups": 4, "layers_per_block": 1}


def unet():
    model = diffusers.UNet2DModel(**_BLOCKS, down_block_types=("DownBlock2D",) * 2, up_block_types=("UpBlock2D",) * 2)
    return model.eval(), {"sample": torch.randn(1, 3, 8, 8), "timestep": torch.tensor([3])}


def conditional_unet():
    return diffusers.UNet2DConditionModel(
        **_BLOCKS,
        cross_attention_dim=8,
        attention_head_dim=2,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
    )


def vae():
    return diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4).eval(), {
        "sample": torch.randn(1, 3, 8, 8)
    }


def llama(tied=True, width=16):
    sizes = {"vocab_size": 32, "hidden_size": width, "intermediate_size": 2 * width}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, num_attention_heads=2, tie_word_embeddings=tied)
    return transformers.LlamaForCausalLM(config).eval(), {"input_ids": TOKENS}


def t5():
    config = transformers.T5Config(vocab_size=32, d_model=16, d_kv=8, d_ff=32, num_layers=2, num_heads=2)
    config.decoder_start_token_id = 0
    return transformers.T5ForConditionalGeneration(config).eval(), {"input_ids": TOKENS, "decoder_input_ids": TOKENS}


def whisper():
    sizes = {"vocab_size": 32, "d_model": 8, "num_mel_bins": 4, "max_source_positions": 4}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 8}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1, "decoder_start_token_id": 2}
    config = transformers.WhisperConfig(**sizes, **tokens, begin_suppress_tokens=None)
    return transformers.WhisperForConditionalGeneration(config).eval(), {"input_features": torch.randn(1, 4, 8)}


def random_map(model, random, devices, main):
    """Any map that covers the model: each module stays whole with some chance, and is otherwise cut up."""
    device_map, chance = {}, random.choice([0, 0.3])

    def place(module, path):
        own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        if path and (own or random.random() < chance):
            device_map[path] = random.choice(devices)
            return
        device_map.update({name: main for name, _ in own})
        for name, child in module.named_children():
            if [*child.parameters(), *child.buffers()]:
                place(child, f"{path}.{name}" if path else name)

    place(model, "")
    return device_map
