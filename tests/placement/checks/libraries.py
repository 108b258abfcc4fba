"""diffusers, transformers and peft."""

import copy
import random

import diffusers
import peft
import torch
import transformers

from placement import models
from placement.models import TOKENS
from placement.rig import FIRST, GPU, SECOND, A, B, folder, offloaded, reloaded, same, same_gradients, split

LAYERS = {
    "model.embed_tokens": FIRST,
    "model.rotary_emb": FIRST,
    "model.layers.0": FIRST,
    "model.layers.1": SECOND,
    "model.norm": SECOND,
    "lm_head": SECOND,
}
OFFLOADED_LAYER = dict.fromkeys(LAYERS, 0) | {"model.layers.1": "cpu"}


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


def _generates_alike(spread, whole, tokens=TOKENS, length=5):
    options = {"max_new_tokens": length, "min_new_tokens": length, "do_sample": False, "pad_token_id": 0}
    assert spread.generate(tokens.to(A), **options).tolist() == whole.generate(tokens, **options).tolist()


def keeps_generation_and_saving():
    whole, _ = models.llama(tied=False)
    for device_map in (LAYERS, OFFLOADED_LAYER):
        spread = reloaded(whole, device_map)
        _generates_alike(spread, whole)
        spread.save_pretrained(path := folder())
        same(type(whole).from_pretrained(path)(TOKENS).logits, whole(TOKENS).logits)


def repairs_generation_on_a_random_split():
    for whole, _ in (models.llama(), models.t5()):
        device_map = models.random_map(whole, random.Random(1), [FIRST, SECOND], FIRST)
        _generates_alike(split(whole, device_map, skip_keys="past_key_values"), whole)


def repairs_a_cache_kept_across_to():
    whole, _ = models.llama(tied=False)
    spread = split(whole, LAYERS, skip_keys="past_key_values")
    cache, expected = spread(TOKENS.to(A)).past_key_values, whole(TOKENS).past_key_values
    spread.to(B)
    for _ in range(4):
        same(spread(TOKENS, past_key_values=cache).logits, whole(TOKENS, past_key_values=expected).logits)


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


def _with_lora(model):
    torch.manual_seed(1)
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj", "lm_head"], init_lora_weights=False)
    return peft.get_peft_model(model, config)


def _trains_alike(spread, whole):
    for model in (spread, whole):
        model.gradient_checkpointing_enable({"use_reentrant": False})
        model.train()
    for _ in range(3):
        actual, expected = spread(TOKENS.to(A), labels=TOKENS.to(A)).loss, whole(TOKENS, labels=TOKENS).loss
        same(actual, expected)
        actual.backward()
        expected.backward()
    same_gradients(spread, whole)


def keeps_lora_on_a_split_by_layers():
    whole, _ = models.llama(tied=False)
    _trains_alike(_with_lora(split(whole, LAYERS)), _with_lora(whole))


def repairs_lora_on_a_random_split():
    whole, _ = models.llama(tied=False)
    spread = _with_lora(split(whole, models.random_map(whole, random.Random(1), [FIRST, SECOND], FIRST)))
    whole = _with_lora(whole)
    _trains_alike(spread, whole)
    same(spread.merge_and_unload()(TOKENS.to(A)).logits, whole.merge_and_unload()(TOKENS).logits)


def repairs_lora_moved_with_its_wrapper():
    whole, _ = models.llama(tied=False)
    _trains_alike(_with_lora(split(whole, LAYERS)).to(B), _with_lora(whole))


def keeps_a_saved_adapter_loading_onto_offloaded_layers():
    whole, _ = models.llama(tied=False)
    adapted = _with_lora(copy.deepcopy(whole))
    adapted.save_pretrained(path := folder(), save_embedding_layers=False)
    spread = peft.PeftModel.from_pretrained(offloaded(whole, OFFLOADED_LAYER), path, torch_device="cpu")
    same(spread(TOKENS.to(GPU)).logits, adapted(TOKENS).logits)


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


def repairs_pretrained_distilgpt2():
    name = "distilbert/distilgpt2"
    whole = transformers.AutoModelForCausalLM.from_pretrained(name)
    tokens = transformers.AutoTokenizer.from_pretrained(name)("The quick brown fox", return_tensors="pt").input_ids
    device_map = models.random_map(whole, random.Random(1), [FIRST, SECOND], FIRST)
    spread = transformers.AutoModelForCausalLM.from_pretrained(name, device_map=device_map)
    assert len({parameter.device for parameter in spread.parameters()}) == 2
    _generates_alike(spread, whole, tokens, length=12)
