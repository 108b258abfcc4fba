"""Runs other people's training scripts, unedited and tiny, on two CPU ranks.

Each must leave upstream's files, and must go on from its last complete checkpoint after a kill in mid-save.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
from harness import free_port, launch

# Kills the main rank as it opens one file of the second checkpoint.
KILLER = """
import os, sys
def audit(name, arguments):
    if name == "open" and str(arguments[0]).endswith(os.environ["KILL_AT"]) and os.environ.get("RANK") == "0":
        os.kill(os.getpid(), 9)
if "KILL_AT" in os.environ:
    sys.addaudithook(audit)
"""
# As in TRL's own quick start, with the usual line to resume.
SFT = """
import os, sys
from datasets import load_dataset
from transformers.trainer_utils import get_last_checkpoint
from trl import SFTConfig, SFTTrainer
arguments = SFTConfig("out", use_cpu=True, bf16=False, max_steps=6, save_steps=2, save_total_limit=1, report_to=[])
rows = load_dataset(f"{sys.argv[1]}/text", split="train")
trainer = SFTTrainer(f"{sys.argv[1]}/model", arguments, train_dataset=rows)
trainer.train(resume_from_checkpoint=get_last_checkpoint("out") if os.path.isdir("out") else None)
trainer.save_model()
"""


def diffusers_script(script, data):
    from diffusers import UNet2DModel
    from PIL import Image

    (data / "images").mkdir()
    for number, pixels in enumerate(np.random.default_rng(0).integers(256, size=(24, 8, 8, 3), dtype=np.uint8)):
        Image.fromarray(pixels).save(data / "images" / f"{number}.png")
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [32]}
    UNet2DModel(sample_size=8, layers_per_block=1, **blocks).save_config(data)
    arguments = f"""
        --train_data_dir {data}/images --model_config_name_or_path {data} --resolution 8 --train_batch_size 2
        --eval_batch_size 1 --ddpm_num_inference_steps 2 --num_epochs 1 --checkpointing_steps 2 --use_ema
        --checkpoints_total_limit 2 --output_dir out --resume_from_checkpoint latest"""
    return [script, *arguments.split()], "checkpoint-4/unet/config.json", "Resuming from checkpoint checkpoint-2"


def trl_script(_script, data):
    import tokenizers
    import transformers

    words = {word: number for number, word in enumerate(["<end>", *"abcdefg"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="<end>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(data / "model")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=8, bos_token_id=0, eos_token_id=0, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(data / "model")
    (data / "text").mkdir()
    rows = np.random.default_rng(0).choice(list("abcdefg"), size=(48, 6))
    (data / "text/train.jsonl").write_text("\n".join(json.dumps({"text": " ".join(row)}) for row in rows))
    (data / "sft.py").write_text(SFT)
    return [data / "sft.py", data], "checkpoint-4/trainer_state.json", "The newest complete checkpoint is"


def run(command, folder, is_guarded=True, **env):
    folder.mkdir(exist_ok=True)
    torchrun = [
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    env |= {"ACCELERATE_USE_CPU": "1", "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(folder.parent)}
    env |= {"HF_DATASETS_CACHE": str(folder.parent / "datasets"), "HF_HUB_OFFLINE": "1"}
    guard = ["-m", "safe_accelerate.run"] * is_guarded
    return launch([[sys.executable, "-m", *torchrun, *guard, *command]], folder, env).finish(seconds=400)


def files_in(folder):
    """Their names and modes. TensorBoard names its own by the time."""
    paths = (path for path in (folder / "out").rglob("*") if "tfevents" not in path.name)
    return {str(path.relative_to(folder)): path.stat().st_mode for path in paths}


def check(prepare, script):
    with tempfile.TemporaryDirectory() as name:
        (data := (scratch := Path(name)) / "data").mkdir()
        (scratch / "sitecustomize.py").write_text(KILLER)
        command, kill_at, words = prepare(script, data)
        run(command, scratch / "upstream", is_guarded=False).assert_finished()
        (healthy := run(command, scratch / "ours")).assert_finished()
        assert files_in(scratch / "ours") == files_in(scratch / "upstream"), healthy.output
        print("reports of the healthy run:", [(each["kind"], each["summary"]) for each in healthy.reports])
        for arm in ("upstream", "ours"):
            folder, is_guarded = scratch / f"killed {arm}", arm == "ours"
            assert any(run(command, folder, is_guarded, KILL_AT=kill_at).codes)
            again = run(command, folder, is_guarded)
            print(f"the restart of {arm} ends with {again.codes}, and leaves {sorted(os.listdir(folder / 'out'))}")
        again.assert_finished()
        assert words in again.output and files_in(folder) == files_in(scratch / "upstream"), again.output


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("script", type=Path, help="examples/unconditional_image_generation/train_unconditional.py")
    parser.add_argument("--only", choices=["diffusers", "trl"])
    options = parser.parse_args()
    for name, prepare in {"diffusers": diffusers_script, "trl": trl_script}.items():
        if options.only in (None, name):
            check(prepare, options.script.resolve())
            print(name, "passes", flush=True)


if __name__ == "__main__":
    main()
