"""transformers' generate."""

import copy
import random

import pytest
import torch
import transformers
from accelerate.hooks import remove_hook_from_module

from device_map import models
from device_map.models import TOKENS
from device_map.rig import (
    FIRST,
    GPU,
    LAYERS,
    OFFLOADED_LAYER,
    SECOND,
    A,
    B,
    folder,
    offloaded,
    reloaded,
    same,
    split,
)
from safe_accelerate import SafeAccelerateError


def _generates_alike(spread, whole, tokens=TOKENS, length=5, device=A):
    options = {"max_new_tokens": length, "min_new_tokens": length, "do_sample": False, "pad_token_id": 0}
    assert spread.generate(tokens.to(device), **options).tolist() == whole.generate(tokens, **options).tolist()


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


_OFFLOADED_EMBEDDING = dict.fromkeys(LAYERS, 0) | {"model.embed_tokens": "cpu"}


def repairs_generation_when_the_models_device_is_meta():
    whole, _ = models.llama(tied=False)
    spread = offloaded(whole, _OFFLOADED_EMBEDDING, skip_keys="past_key_values")
    assert spread.generate(max_new_tokens=3).tolist() == whole.generate(max_new_tokens=3).tolist()


def repairs_speech_with_its_encoder_elsewhere():
    whole, features = models.whisper()
    for place in (SECOND, "cpu"):
        device_map = {"model.encoder": place, "model.decoder": 0, "proj_out": 0}
        spread = offloaded(whole, device_map, skip_keys="past_key_values")
        _generates_alike(spread, whole, features["input_features"], device=GPU)


def keeps_generate_a_method():
    spread = split(models.llama(tied=False)[0], LAYERS, skip_keys="past_key_values")
    for model in (spread, copy.deepcopy(spread)):
        assert model.generate.__self__ is model
        assert "GenerationMixin.generate" in str(model.generate.__func__)
        assert model.generate.__wrapped__ is type(model).generate.__wrapped__
    remove_hook_from_module(spread, recurse=True)
    assert "generate" not in vars(spread)


def keeps_the_watch_away_from_a_compiled_forward():
    spread, watched = split(models.llama(tied=False)[0], LAYERS, skip_keys="past_key_values"), []
    spread.register_forward_pre_hook(lambda *_: watched.append(torch.overrides.has_torch_function((TOKENS,))))
    torch.compiler.reset()
    spread.forward = torch.compile(spread.forward, backend="eager")
    spread.generate(TOKENS.to(B), max_new_tokens=1)
    assert watched == [False]


def says_where_inputs_go_when_the_models_device_is_meta():
    spread = offloaded(models.llama(tied=False)[0], _OFFLOADED_EMBEDDING)
    for call in (spread, spread.generate):
        with pytest.raises(SafeAccelerateError, match=f"input on the meta device.*Send inputs to {GPU}"):
            call(TOKENS.to(spread.device))


def says_what_failed_in_generate_and_repairs_the_next():
    whole, _ = models.llama(tied=False)
    spread, zeros = split(whole, LAYERS, skip_keys="past_key_values"), torch.zeros(32, device=B)
    options = {"max_new_tokens": 3, "logits_processor": [lambda _tokens, scores: scores + zeros]}
    with pytest.raises(SafeAccelerateError, match="LlamaForCausalLM failed with tensors on"):
        spread.generate(TOKENS.to(A), **options)
    assert spread.generate(TOKENS.to(A), **options).tolist() == whole.generate(TOKENS, max_new_tokens=3).tolist()


def repairs_generation_when_the_map_cuts_a_layer():
    def mix(_tokens, scores):
        return scores + spread.model.layers[0].mlp.up_proj.weight.sum() * 0

    whole, _ = models.llama(tied=False)
    parts = {f"model.layers.0.{name}": FIRST for name, _ in whole.model.layers[0].named_children()}
    device_map = {name: place for name, place in LAYERS.items() if name != "model.layers.0"} | parts
    spread = split(whole, device_map | {"model.layers.0.mlp": SECOND}, skip_keys="past_key_values")
    tokens = spread.generate(TOKENS.to(A), max_new_tokens=3, logits_processor=[mix])
    assert tokens.tolist() == whole.generate(TOKENS, max_new_tokens=3).tolist()


def keeps_the_usual_generation_unwatched():
    def note(_tokens, scores):
        watched.append(torch.overrides.has_torch_function((scores,)))
        return scores

    watched, spread = [], split(models.llama(tied=False)[0], LAYERS, skip_keys="past_key_values")
    copy.deepcopy(spread).generate(TOKENS.to(A), max_new_tokens=3, min_new_tokens=3, logits_processor=[note])
    assert watched == [False] * 3


def keeps_compiled_generation_from_inputs_elsewhere():
    def record(graph, _inputs):
        graphs.append(graph)
        return graph

    graphs, (whole, _) = [], models.llama(tied=False)
    config = transformers.CompileConfig(fullgraph=True, backend=record, mode=None)
    config._compile_all_devices = True
    torch.compiler.reset()
    spread = split(
        whole, dict.fromkeys(LAYERS, SECOND), main_device=SECOND, force_hooks=True, skip_keys="past_key_values"
    )
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "pad_token_id": 0}
    tokens = spread.generate(TOKENS.to(A), cache_implementation="static", compile_config=config, **options)
    assert tokens.tolist() == whole.generate(TOKENS, **options).tolist()
    assert len(graphs) == 1


def repairs_pretrained_distilgpt2():
    name = "distilbert/distilgpt2"
    whole = transformers.AutoModelForCausalLM.from_pretrained(name)
    tokens = transformers.AutoTokenizer.from_pretrained(name)("The quick brown fox", return_tensors="pt").input_ids
    device_map = models.random_map(whole, random.Random(1), [FIRST, SECOND], FIRST)
    spread = transformers.AutoModelForCausalLM.from_pretrained(name, device_map=device_map)
    assert len({parameter.device for parameter in spread.parameters()}) == 2
    _generates_alike(spread, whole, tokens, length=12)
