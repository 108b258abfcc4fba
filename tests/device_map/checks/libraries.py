"""Random splits, automatic maps and pipelines of diffusers and transformers."""

import copy
import random

import diffusers
import torch
from accelerate import init_empty_weights, load_checkpoint_and_dispatch

from device_map import models
from device_map.models import TOKENS
from device_map.rig import FIRST, GPU, LAYERS, SECOND, A, B, folder, offloaded, reloaded, same, same_gradients, split


def _on(device, inputs):
    return {name: value.to(device) for name, value in inputs.items()}


def _any_split_agrees(whole, inputs, splits=6):
    expected = whole(**inputs)[0]
    expected.square().mean().backward()
    skip_keys = getattr(whole, "_skip_keys_device_placement", None)
    for seed in range(splits):
        offloads = seed % 3 == 2
        devices = [0, SECOND, "cpu", "disk"] if offloads else [FIRST, SECOND]
        device_map = models.random_map(whole, random.Random(seed), devices, devices[0])
        options = {"skip_keys": skip_keys, "offload_dir": folder(), "force_hooks": True}
        spread = split(whole, device_map, main_device=devices[0], **options)
        spread.zero_grad()
        try:
            same(actual := spread(**_on(A, inputs))[0], expected)
            if not offloads:
                actual.square().mean().backward()
                same_gradients(spread, whole)
        except Exception as error:
            raise AssertionError(f"seed {seed}: {device_map}") from error


def repairs_random_splits_of_a_unet():
    _any_split_agrees(*models.unet())


def repairs_random_splits_of_a_vae():
    _any_split_agrees(*models.vae())


def repairs_random_splits_of_llama():
    _any_split_agrees(*models.llama())


def repairs_random_splits_of_t5():
    _any_split_agrees(*models.t5(), splits=3)


def repairs_from_pretrained_onto_one_device():
    whole, _ = models.llama()
    same(reloaded(whole, {"": SECOND})(TOKENS.to(A)).logits, whole(TOKENS).logits)


def keeps_a_model_loaded_onto_one_device_in_one_graph():
    whole, _ = models.llama(tied=False)
    torch.compiler.reset()
    compiled = torch.compile(reloaded(whole, {"": SECOND}).cpu(), backend="eager", fullgraph=True)
    same(compiled(TOKENS, use_cache=False).logits, whole(TOKENS).logits)


def repairs_the_first_compiled_call_of_a_random_split():
    for whole, inputs in (models.llama(tied=False), models.unet()):
        device_map = models.random_map(whole, random.Random(1), [FIRST, SECOND], FIRST)
        torch.compiler.reset()
        compiled = torch.compile(split(whole, device_map, skip_keys="past_key_values"), backend="eager")
        same(compiled(**_on(A, inputs))[0], whole(**inputs)[0])


def repairs_any_place_for_tied_weights_on_disk():
    whole, _ = models.llama()
    for embedding, head in (("disk", SECOND), ("disk", "cpu"), (SECOND, "disk"), ("cpu", "disk")):
        device_map = dict.fromkeys(LAYERS, 0) | {"model.embed_tokens": embedding, "lm_head": head}
        spread = reloaded(whole, device_map, offload_folder=folder())
        for _ in range(3):
            same(spread(TOKENS.to(GPU)).logits, whole(TOKENS).logits)


def repairs_a_disk_entry_with_nothing_to_store():
    whole, _ = models.llama(tied=False)
    spread = offloaded(whole, dict.fromkeys(LAYERS, 0) | {"model.rotary_emb": "disk"}, offload_dir=folder())
    same(spread(TOKENS.to(GPU)).logits, whole(TOKENS).logits)


def repairs_a_checkpoint_with_one_of_two_tied_weights_on_disk():
    whole, _ = models.llama()
    whole.save_pretrained(path := folder())
    for embedding, head in (("disk", "cpu"), ("cpu", "disk")):
        with init_empty_weights():
            empty = type(whole)(whole.config)
        empty.tie_weights()
        device_map = dict.fromkeys(LAYERS, "cpu") | {"model.embed_tokens": embedding, "lm_head": head}
        spread = load_checkpoint_and_dispatch(empty, path, device_map, offload_folder=folder())
        same(spread(TOKENS).logits, whole(TOKENS).logits)


def repairs_an_automatic_map_for_a_unet():
    whole, inputs = models.unet()
    size = sum(parameter.nbytes for parameter in whole.parameters())
    spread = reloaded(whole, "auto", max_memory={0: size // 2, SECOND or "cpu": size})
    assert len(set(spread.hf_device_map.values())) == 2
    same(spread(**_on(A, inputs)).sample, whole(**inputs).sample)


def repairs_encode_and_decode():
    whole, inputs = models.vae()
    spread = split(whole, models.random_map(whole, random.Random(1), [FIRST, SECOND], FIRST))
    latents = whole.encode(inputs["sample"]).latent_dist.mean
    same(spread.encode(inputs["sample"].to(A)).latent_dist.mean, latents)
    same(spread.decode(latents.to(A)).sample, whole.decode(latents).sample)


_ABSENT = dict.fromkeys(["text_encoder", "tokenizer", "safety_checker", "feature_extractor"])


def _pipeline():
    parts = {"vae": models.vae()[0], "unet": models.conditional_unet(), "scheduler": diffusers.DDIMScheduler()}
    return diffusers.StableDiffusionPipeline(**parts, **_ABSENT, requires_safety_checker=False)


def _image(pipeline):
    pipeline.set_progress_bar_config(disable=True)
    options = {"guidance_scale": 1, "num_inference_steps": 2, "output_type": "pt"}
    return pipeline(prompt_embeds=torch.ones(1, 2, 8), generator=torch.Generator().manual_seed(0), **options).images


def _balanced(whole):
    whole.save_pretrained(path := folder())
    return type(whole).from_pretrained(path, device_map="balanced", **_ABSENT)


def keeps_a_balanced_pipeline():
    whole = _pipeline()
    same(_image(_balanced(whole)), _image(whole), 1e-3)


def repairs_a_pipeline_whose_parts_were_moved():
    whole = _pipeline()
    spread = _balanced(whole)
    spread.unet.cpu()
    spread.vae.decoder.to(B)
    same(_image(spread), _image(whole), 1e-3)


def keeps_sequential_offload_of_a_pipeline():
    whole = _pipeline()
    spread = copy.deepcopy(whole)
    spread.enable_sequential_cpu_offload(device=GPU)
    same(_image(spread), _image(whole), 1e-3)
