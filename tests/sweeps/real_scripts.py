"""Runs other people's training scripts, unedited and tiny, on two CPU ranks.

Each must leave upstream's files, and must go on from its last complete checkpoint after a kill in mid-save. Under
`supervise`, each must finish through ten seeded faults, and train on the samples of its uninterrupted run.
"""

import argparse
import itertools
import json
import os
import random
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

# Logs each batch that is trained on, and meets each fault once, in that step's forward pass.
def watch(original, _instance, args, kwargs):
    import hashlib, json, time, torch
    rank, batch = os.environ["RANK"], kwargs["input_ids"] if "input_ids" in kwargs else args[0]
    if torch.is_grad_enabled():
        seen = ",".join(hashlib.sha1(each.numpy().tobytes()).hexdigest()[:6] for each in batch)
        with open(f"seen-{rank}", "a+") as log:
            number = log.tell() // 14
            print(seen, file=log)
        for at, fault, victim in json.loads(os.environ["FAULTS"]):
            if (at, str(victim)) == (number, rank):
                time.sleep(0.7)
                if fault != "hang":
                    os.kill(*(os.getpid(), 9) if fault == "kill" else (int(open("pid").read()), 15))
                time.sleep({"hang": 3600}.get(fault, 0.5))
    return original(*args, **kwargs)
if "FAULTS" in os.environ:
    import wrapt
    for module, name in [
        ("diffusers.schedulers.scheduling_ddpm", "DDPMScheduler.add_noise"),
        ("transformers.models.llama.modeling_llama", "LlamaModel.forward"),
    ]:
        wrapt.register_post_import_hook(lambda it, name=name: wrapt.wrap_function_wrapper(it, name, watch), module)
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


def environment(folder):
    paths = os.pathsep.join([str(folder.parent), os.environ.get("PYTHONPATH", "")])
    env = {"ACCELERATE_USE_CPU": "1", "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": paths}
    return env | {"HF_DATASETS_CACHE": str(folder.parent / "datasets"), "HF_HUB_OFFLINE": "1"}


def run(command, folder, is_guarded=True, **env):
    folder.mkdir(exist_ok=True)
    torchrun = [
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    guard = ["-m", "safe_accelerate.run"] * is_guarded
    return launch([[sys.executable, "-m", *torchrun, *guard, *command]], folder, environment(folder) | env).finish(400)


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


def supervised_command(name, script, data):
    python, port = [sys.executable, "-m"], str(free_port())
    if name == "diffusers":
        options = ["--num_epochs=8", "--checkpointing_steps=4", "--save_images_epochs=99", "--save_model_epochs=99"]
        torchrun = [*python, "torch.distributed.run", "--nproc-per-node=2", f"--master-port={port}"]
        return [*torchrun, *diffusers_script(script, data)[0], *options]
    trl_script(script, data)
    arguments = f"""
        --model_name_or_path {data}/model --dataset_name {data}/text --output_dir out --use_cpu --bf16 False
        --max_steps 48 --save_steps 10 --save_total_limit 2 --per_device_train_batch_size 2 --report_to none
        --multi_gpu --num_processes 2 --main_process_port {port}"""
    return [Path(sys.executable).with_name("trl"), "sft", *arguments.split()]


def supervise(command, folder, faults):
    """Runs the command again after each preemption, as a scheduler would. Returns what each rank has trained on."""
    folder.mkdir()
    env = environment(folder) | {"FAULTS": json.dumps(faults), "SAFE_ACCELERATE_TIMEOUT": "30"}
    for _ in range(1 + sum(fault == "preemption" for _, fault, _ in faults)):
        job = launch([[sys.executable, "-m", "safe_accelerate", "supervise", "--", *command]], folder, env)
        (folder / "pid").write_text(str(job.pids[0]))
        outcome = job.finish(1800)
        assert outcome.codes[0] in (0, 75) and not outcome.leftovers, outcome.output
    outcome.assert_finished()
    print(outcome.output[outcome.output.rindex("safe_accelerate:") :])
    return outcome, [(folder / f"seen-{rank}").read_text().split() for rank in range(2)]


def check_supervised(name, script):
    draw = random.Random(0)
    kinds = draw.sample(["kill"] * 4 + ["hang"] * 3 + ["preemption"] * 3, 10)
    faults = [[6 + 4 * number + draw.randrange(2), kind, draw.randrange(2)] for number, kind in enumerate(kinds)]
    with tempfile.TemporaryDirectory() as folder:
        (data := (scratch := Path(folder)) / "data").mkdir()
        (scratch / "sitecustomize.py").write_text(KILLER)
        command = supervised_command(name, script, data)
        outcome, seen = supervise(command, scratch / "faulty", faults)
        rescues = [each["rescue"] for each in outcome.reports if "rescue" in each]
        print("rescues:", [(each["step"], each["saved"], each["exact"], each["caveats"]) for each in rescues])
        print("warnings:", {each["summary"].partition("/")[2] for each in outcome.reports if not each["fatal"]})
        # A batch comes twice in a row if a fault has cut its step short.
        trained = [[batch for batch, _ in itertools.groupby(each)] for each in seen]
        if name == "trl":
            assert trained == supervise(command, scratch / "twin", [])[1], trained
            weights = [(scratch / each / "out/model.safetensors").read_bytes() for each in ("faulty", "twin")]
            print("the same bits:", weights[0] == weights[1])
            assert weights[0] == weights[1] or not all(each["exact"] for each in rescues)
        else:  # The script has no seed, so it has no twin. Each epoch has to hold each image.
            epochs = [
                {it for each in trained for batch in each[at : at + 6] for it in batch.split(",")}
                for at in range(0, 48, 6)
            ]
            assert list(map(len, trained)) == [48, 48] and [len(each) for each in epochs] == [24] * 8, epochs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("script", type=Path, help="examples/unconditional_image_generation/train_unconditional.py")
    parser.add_argument("--only", choices=["diffusers", "trl"])
    parser.add_argument("--supervised", action="store_true", help="leave out the kill in a save")
    options = parser.parse_args()
    for name, prepare in {"diffusers": diffusers_script, "trl": trl_script}.items():
        if options.only in (None, name):
            if not options.supervised:
                check(prepare, options.script.resolve())
            check_supervised(name, options.script.resolve())
            print(name, "passes", flush=True)


if __name__ == "__main__":
    main()
