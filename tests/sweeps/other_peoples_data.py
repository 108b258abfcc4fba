"""Writes tiny random models and datasets into the working directory, under the names that the scripts ask for."""

import io
import json
import string
import tarfile
from pathlib import Path

import diffusers
import numpy as np
import timm
import tokenizers
import torch
import transformers
from PIL import Image

LETTERS = list(string.ascii_lowercase)
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
# `evaluate.load` takes a local metric in place of the Hub's.
METRIC = """
import datasets
import evaluate
class Accuracy(evaluate.Metric):
    def _info(self):
        features = datasets.Features(predictions=datasets.Value("int64"), references=datasets.Value("int64"))
        return evaluate.MetricInfo(description="", citation="", features=features)
    def _compute(self, predictions, references):
        return {"accuracy": sum(a == b for a, b in zip(predictions, references)) / len(references), "f1": 0.0}
"""
draw = np.random.default_rng(0)


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def sentence():
    return " ".join(draw.choice(LETTERS, size=draw.integers(3, 8))) + " "


def picture():
    return Image.fromarray(draw.integers(256, size=(32, 32, 3), dtype=np.uint8))


def dataset(folder, row, config="default", **sizes):
    for split, size in sizes.items():
        write(f"{folder}/{split}-{size}.jsonl", "\n".join(json.dumps(row(number)) for number in range(size)))
    # The cache of `datasets` tells two folders of one name apart only by this list.
    files = [{"split": split, "path": f"{split}-{size}.jsonl"} for split, size in sizes.items()]
    write(f"{folder}/README.md", f"---\nconfigs: {json.dumps([{'config_name': config, 'data_files': files}])}\n---\n")


def text_data():
    def pair(number):
        return {"sentence1": sentence(), "sentence2": sentence(), "label": number % 2, "idx": number}

    def text(_number):
        return {"text": sentence()}

    def preference(_number):
        return {"prompt": sentence(), "chosen": sentence(), "rejected": sentence()}

    def product(number):
        return {"query": sentence(), "product_title": sentence(), "relevance_label": number % 2}

    # accelerate's examples warm up for 100 batches, so three epochs have to hold more than that.
    dataset("nyu-mll/glue", pair, "mrpc", train=790, validation=70, test=70)
    dataset("full-size/glue", pair, "mrpc", train=3668, validation=70, test=70)
    dataset("Salesforce/wikitext", text, "wikitext-2-v1", train=500, validation=64)
    dataset("sentences", text, train=90, validation=16, test=16)
    dataset("preferences", preference, train=90, test=16)
    dataset("prompts", lambda _: {"prompt": sentence()}, train=148, test=8)
    dataset(
        "chats", lambda _: {"messages": [{"role": it, "content": sentence()} for it in ("user", "assistant")]}, train=90
    )
    dataset("products", product, train=90, validation=16)
    write("glue/glue.py", METRIC)
    write("roc_auc/roc_auc.py", METRIC.replace("predictions", "prediction_scores").replace("int64", "float32"))


def language_models():
    words = {word: number for number, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *LETTERS])}
    transformers.BertTokenizer(vocab=words, model_max_length=64).save_pretrained("bert-base-cased")
    config = transformers.BertConfig(vocab_size=len(words), max_position_embeddings=128, **SIZES)
    transformers.BertModel(config).save_pretrained("bert-base-cased")

    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="[UNK]"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    special = {"eos_token": "[SEP]", "pad_token": "[PAD]", "mask_token": "[MASK]"}
    inputs = ["input_ids", "attention_mask"]
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, model_input_names=inputs, **special)
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    ids = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
    for folder in ("llama", "teacher", "HuggingFaceTB/SmolLM-360M", "reward"):
        config = transformers.LlamaConfig(vocab_size=len(words), num_labels=1, **ids, **SIZES)
        kind = transformers.LlamaForSequenceClassification if folder == "reward" else transformers.LlamaForCausalLM
        kind(config).save_pretrained(folder)
        tokenizer.save_pretrained(folder)


def image_data():
    for folder, size in {"images": 22, "pairs": 22, "instance": 6, "class": 8}.items():
        Path(folder).mkdir()
        for number in range(size):
            picture().save(f"{folder}/{number}.png")

    rows = [{"file_name": f"{number}.png", "text": sentence()} for number in range(22)]
    write("images/metadata.jsonl", "\n".join(map(json.dumps, rows)))
    pairs = [row | {"conditioning_image_file_name": rows[at - 1]["file_name"]} for at, row in enumerate(rows)]
    write("pairs/metadata.jsonl", "\n".join(map(json.dumps, pairs)))
    with tarfile.open("shard.tar", "w") as shard:
        for number in range(22):
            for ending, content in {
                "png": Path(f"images/{number}.png").read_bytes(),
                "txt": sentence().encode(),
            }.items():
                entry = tarfile.TarInfo(f"{number}.{ending}")
                entry.size = len(content)
                shard.addfile(entry, io.BytesIO(content))


def autoencoder(**more):
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    return diffusers.AutoencoderKL(block_out_channels=[8] * 4, norm_num_groups=4, sample_size=32, **blocks, **more)


def conditional_unet(**more):
    return diffusers.UNet2DConditionModel(
        sample_size=4,
        block_out_channels=[16, 16],
        layers_per_block=1,
        norm_num_groups=4,
        attention_head_dim=2,
        down_block_types=["DownBlock2D", "CrossAttnDownBlock2D"],
        up_block_types=["CrossAttnUpBlock2D", "UpBlock2D"],
        **more,
    )


def pipelines():
    words = ["<|startoftext|>", "<|endoftext|>", *LETTERS, *(f"{letter}</w>" for letter in LETTERS)]
    tokenizer = transformers.CLIPTokenizer({word: n for n, word in enumerate(words)}, merges=[], model_max_length=77)
    ids = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    config = transformers.CLIPTextConfig(vocab_size=len(words), projection_dim=16, **ids, **SIZES)
    clip, projected = transformers.CLIPTextModel(config), transformers.CLIPTextModelWithProjection(config)
    pieces = [(piece, -1.0) for piece in ["<pad>", "</s>", "<unk>", "▁", *LETTERS]]
    t5_tokenizer = transformers.T5Tokenizer(vocab=pieces, extra_ids=0)
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    t5 = transformers.T5EncoderModel(transformers.T5Config(vocab_size=len(pieces), **sizes))
    ddim = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    flow = diffusers.FlowMatchEulerDiscreteScheduler()

    unet = conditional_unet(cross_attention_dim=16)
    sd = diffusers.StableDiffusionPipeline(autoencoder(), clip, tokenizer, unet, ddim, None, None, None, False)
    sd.save_pretrained("sd")

    added = {"addition_embed_type": "text_time", "addition_time_embed_dim": 4}
    unet = conditional_unet(cross_attention_dim=32, projection_class_embeddings_input_dim=6 * 4 + 16, **added)
    sdxl = diffusers.StableDiffusionXLPipeline(autoencoder(), clip, projected, tokenizer, tokenizer, unet, ddim)
    sdxl.save_pretrained("sdxl")

    sizes = {"num_attention_heads": 2, "attention_head_dim": 8, "joint_attention_dim": 32}
    vae = autoencoder(shift_factor=0.1)
    transformer = diffusers.SD3Transformer2DModel(
        4, 1, 4, num_layers=2, caption_projection_dim=16, pooled_projection_dim=32, out_channels=4, **sizes
    )
    encoders = [projected, tokenizer, projected, tokenizer, t5, t5_tokenizer]
    diffusers.StableDiffusion3Pipeline(transformer, flow, vae, *encoders).save_pretrained("sd3")

    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16, num_layers=1, num_single_layers=1, pooled_projection_dim=16, axes_dims_rope=[2, 2, 4], **sizes
    )
    diffusers.FluxPipeline(flow, vae, clip, tokenizer, t5, t5_tokenizer, transformer).save_pretrained("flux")


def image_models():
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [32]}
    diffusers.UNet2DModel(sample_size=8, layers_per_block=1, **blocks).save_config("unet")
    diffusers.VQModel(block_out_channels=[8], norm_num_groups=4, num_vq_embeddings=32).save_config("vq")
    write("discriminator/config.json", json.dumps({"in_channels": 3, "hidden_channels": 8, "depth": 4}))
    # This is the network behind the VQGAN's perceptual loss.
    network = timm.create_model("test_resnet")
    network.pretrained_cfg["input_size"] = (3, 32, 32)
    timm.models.save_for_hf(network, "perceptual", safe_serialization=True)


if __name__ == "__main__":
    torch.manual_seed(0)
    for make in (text_data, language_models, image_data, pipelines, image_models):
        make()
