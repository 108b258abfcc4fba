"""peft."""

import copy
import random

import peft
import pytest
import torch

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
    same_gradients,
    split,
)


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


def repairs_a_saved_adapter_loading_onto_layers_on_disk():
    whole, _ = models.llama(tied=False)
    adapted = _with_lora(copy.deepcopy(whole))
    adapted.save_pretrained(path := folder(), save_embedding_layers=False)
    base = reloaded(whole, OFFLOADED_LAYER | {"model.layers.1": "disk"}, offload_folder=folder())
    spread = peft.PeftModel.from_pretrained(base, path, torch_device="cpu")
    same(spread(TOKENS.to(GPU)).logits, adapted(TOKENS).logits)


def _adapted(config):
    whole, _ = models.llama(tied=False)
    spread = peft.get_peft_model(split(whole, LAYERS, skip_keys="past_key_values"), copy.deepcopy(config))
    whole = peft.get_peft_model(whole, config)
    spread.load_state_dict(whole.state_dict())
    return spread, whole


def repairs_the_loss_that_adalora_adds():
    config = peft.AdaLoraConfig(init_r=2, target_r=1, total_step=9, target_modules=["q_proj"], task_type="CAUSAL_LM")
    _trains_alike(*_adapted(config))


def repairs_a_learnt_prompt_on_another_device():
    spread, whole = _adapted(peft.PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"))
    spread.prompt_encoder.to(B)
    same(spread(TOKENS.to(A)).logits, whole(TOKENS).logits)
    options = {"max_new_tokens": 3, "pad_token_id": 0}
    tokens = spread.generate(input_ids=TOKENS.to(A), **options)
    assert tokens.tolist() == whole.generate(input_ids=TOKENS, **options).tolist()


def keeps_a_wrapper_that_is_copied_compiled_or_interrupted():
    def interrupt(*_):
        raise KeyboardInterrupt

    spread, whole = _adapted(peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[], task_type="CAUSAL_LM"))
    assert "forward" not in vars(spread)  # accelerate's unwrap_model would bind it a second time
    torch.compiler.reset()
    for model in (spread, copy.deepcopy(spread), torch.compile(spread, backend="eager", fullgraph=True)):
        same(model(TOKENS.to(A), use_cache=False).logits, whole(TOKENS).logits)
    spread.get_input_embeddings().register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        spread(TOKENS.to(A))
    assert not torch.overrides.has_torch_function((TOKENS,))
