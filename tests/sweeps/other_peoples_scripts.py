"""Runs the training scripts of accelerate, diffusers, PEFT and TRL, unedited and tiny, on two CPU ranks.

Each must finish, and draw no finding but those that are listed here as true.
"""

import argparse
import importlib.util
import re
import shlex
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from harness import Forker, free_port, launch
from sweeps.real_scripts import environment

JOB = Path(__file__).with_name("other_peoples_scripts_job.py")
DATA = Path(__file__).with_name("other_peoples_data.py")
DEADLINE = 600
# Ranks are forked from a parent that has imported these. TRL is not among them, since two versions of it are used.
WARM = """
    datasets evaluate peft timm torch.utils.tensorboard transformers.trainer transformers.models.bert.modeling_bert
    transformers.models.llama.modeling_llama transformers.models.auto.processing_auto diffusers.training_utils
    diffusers.pipelines.stable_diffusion.pipeline_stable_diffusion diffusers.models.transformers.transformer_flux
    diffusers.models.autoencoders.autoencoder_kl
""".split()  # noqa: SIM905


@dataclass
class Script:
    path: str  # It lies in the checkouts, unless it begins with "installed/".
    options: str = ""
    resume: str = ""  # With these further options it runs a second time, in the same folder.
    folders: dict = field(default_factory=dict)  # The data that it finds under a name, where that is not the usual.
    true: dict = field(default_factory=dict)  # For each true finding, a pattern of its text and the reason.
    error: str = ""  # A pattern of the error with which it also ends without us, once it has trained.


def accelerate(path, options="", **more):
    return Script(f"accelerate/examples/{path}.py", f"--cpu {options}", **more)


def diffusers(path, options, schedule="cosine", accumulation=2, epochs=None, checkout="diffusers", **more):
    length = f"--num_train_epochs {epochs}" if epochs else "--max_train_steps 18"
    common = f"""
        --output_dir out --resolution 32 --train_batch_size 2 {length} --checkpointing_steps 10 --seed 0
        --gradient_accumulation_steps {accumulation} --lr_scheduler {schedule} --lr_warmup_steps 2"""
    return Script(f"{checkout}/examples/{path}.py", f"{common} {options}", **more)


def trl(path, options, **more):
    common = """
        --model_name_or_path llama --output_dir out --use_cpu --bf16 False --report_to none --max_steps 18
        --per_device_train_batch_size 2 --gradient_accumulation_steps 2 --warmup_steps 2 --save_steps 10"""
    return Script(f"{path}.py", f"{common} {options}", **more)


RESTORED = {"^restored the order of the samples": "This is a notice, and the script does resume there."}
SAVED_BY_ONE_RANK = RESTORED | {"random_states_1.pkl is missing": "Only the main rank calls save_state."}
UNSCALED_SCHEDULE = "The script does not multiply its schedule's length by the number of ranks."

LATEST = "--resume_from_checkpoint latest"
SD, SDXL, SD3, FLUX = (f"--pretrained_model_name_or_path {name}" for name in ("sd", "sdxl", "sd3", "flux"))
IMAGES = "--dataset_name images"
INSTANCE = "--instance_data_dir instance --instance_prompt 'a b'"
PRIOR = "--with_prior_preservation --class_data_dir class --class_prompt b --num_class_images 8"
TEACHER = """
    --pretrained_teacher_model sd --train_shards_path_or_url shard.tar --max_train_samples 48
    --dataloader_num_workers 1"""
ROLLOUTS = "--dataset_name prompts --reward_model_name_or_path reward --num_generations 2 --max_completion_length 4"

SCRIPTS = {
    "nlp": accelerate("nlp_example"),
    "complete_nlp": accelerate(
        "complete_nlp_example",
        "--checkpointing_steps epoch --output_dir out --with_tracking --mixed_precision bf16",
        resume="--resume_from_checkpoint out/epoch_0",
        true=RESTORED,
    ),
    "accumulation": accelerate("by_feature/gradient_accumulation", "--gradient_accumulation_steps 4"),
    "automatic_accumulation": accelerate(
        "by_feature/automatic_gradient_accumulation", folders={"nyu-mll": "full-size"}
    ),
    "token_accumulation": accelerate(
        "by_feature/gradient_accumulation_for_autoregressive_models",
        "--gradient_accumulation_steps 3 --per_device_batch_size 16",
    ),
    "checkpointing": accelerate(
        "by_feature/checkpointing",
        "--checkpointing_steps 30 --output_dir out",
        resume="--resume_from_checkpoint out/step_30",
        true=RESTORED,
    ),
    "cross_validation": accelerate("by_feature/cross_validation", "--num_folds 2"),
    "comm_hook": accelerate("by_feature/ddp_comm_hook", "--ddp_comm_hook fp16"),
    "early_stopping": accelerate("by_feature/early_stopping"),
    "local_sgd": accelerate("by_feature/local_sgd", "--gradient_accumulation_steps 2 --local_sgd_steps 4"),
    "memory": accelerate("by_feature/memory"),
    "metrics": accelerate("by_feature/multi_process_metrics"),
    "schedule_free": accelerate("by_feature/schedule_free"),
    "unconditional": Script(
        "diffusers/examples/unconditional_image_generation/train_unconditional.py",
        """--train_data_dir images --model_config_name_or_path unet --resolution 8 --train_batch_size 2 --num_epochs 6
        --eval_batch_size 1 --ddpm_num_inference_steps 2 --gradient_accumulation_steps 2 --lr_warmup_steps 2 --use_ema
        --checkpointing_steps 10 --output_dir out""",
    ),
    "text_to_image": diffusers(
        "text_to_image/train_text_to_image",
        f"{SD} {IMAGES} --use_ema --snr_gamma 5 --gradient_checkpointing",
        resume=LATEST,
        true=SAVED_BY_ONE_RANK,
    ),
    "text_to_image_lora": diffusers(
        "text_to_image/train_text_to_image_lora", f"{SD} {IMAGES} --mixed_precision bf16", "linear", 4, epochs=9
    ),
    "text_to_image_sdxl": diffusers("text_to_image/train_text_to_image_sdxl", f"{SDXL} {IMAGES} --scale_lr", epochs=6),
    "dreambooth": diffusers(
        "dreambooth/train_dreambooth", f"{SD} {INSTANCE} {PRIOR} --train_text_encoder", "polynomial", 1
    ),
    "dreambooth_lora": diffusers(
        "dreambooth/train_dreambooth_lora",
        f"{SD} {INSTANCE} --train_text_encoder",
        "linear",
        1,
        resume=LATEST,
        true=SAVED_BY_ONE_RANK,
    ),
    "dreambooth_lora_sdxl": diffusers(
        "dreambooth/train_dreambooth_lora_sdxl", f"{SDXL} {INSTANCE} --train_text_encoder", "constant_with_warmup"
    ),
    "dreambooth_sd3": diffusers(
        "dreambooth/train_dreambooth_sd3", f"{SD3} {INSTANCE} --lr_num_cycles 2", "cosine_with_restarts"
    ),
    "dreambooth_lora_flux": diffusers(
        "dreambooth/train_dreambooth_lora_flux",
        f"{FLUX} {INSTANCE} --optimizer prodigy --learning_rate 1 --max_sequence_length 8 --cache_latents",
        "constant",
    ),
    "dreambooth_lora_sd3": diffusers(
        "dreambooth/train_dreambooth_lora_sd3",
        f"{SD3} {INSTANCE} --mixed_precision bf16",
        "polynomial",
        3,
    ),
    "pivotal_tuning": diffusers(
        "advanced_diffusion_training/train_dreambooth_lora_sdxl_advanced",
        f"{SDXL} {INSTANCE} --instance_prompt 'a TOK' --train_text_encoder_ti",
    ),
    "textual_inversion": diffusers(
        "textual_inversion/textual_inversion",
        f"{SD} --train_data_dir instance --placeholder_token '<toy>' --initializer_token a --repeats 4 --scale_lr",
    ),
    "textual_inversion_sdxl": diffusers(
        "textual_inversion/textual_inversion_sdxl",
        f"{SDXL} --train_data_dir instance --placeholder_token '<toy>' --initializer_token a --repeats 4",
        "linear",
    ),
    "custom_diffusion": diffusers(
        "custom_diffusion/train_custom_diffusion",
        f"{SD} {INSTANCE} --instance_prompt '<new> b' --modifier_token '<new>' --initializer_token a --noaug",
        true={
            "replica_drift.*custom_diffusion.weight": "The script never calls the DDP wrapper of these layers.",
            "replica_drift.*token_embedding": "It is clipped together with those layers, so by each rank's own norm.",
        },
    ),
    "controlnet": diffusers("controlnet/train_controlnet", f"{SD} --dataset_name pairs --set_grads_to_none", epochs=6),
    "controlnet_sdxl": diffusers("controlnet/train_controlnet_sdxl", f"{SDXL} --dataset_name pairs", "linear", 4),
    "instruct_pix2pix": diffusers(
        "instruct_pix2pix/train_instruct_pix2pix",
        f"""{SD} --dataset_name pairs --original_image_column conditioning_image --edited_image_column image
        --edit_prompt_column text --conditioning_dropout_prob 0.05""",
        "linear",
        epochs=6,
    ),
    "vqgan": diffusers(
        "vqgan/train_vqgan",
        f"""{IMAGES} --model_config_name_or_path vq --discriminator_config_name_or_path discriminator --use_ema
        --timm_model_backend local-dir:perceptual --timm_model_layers layer1 --timm_model_offset 3
        --discr_lr_scheduler cosine --max_train_steps 36""",
        true={"the loader is not sharded": "The script does not prepare its loader, and all ranks have one seed."},
    ),
    "lcm_distillation": diffusers(
        "consistency_distillation/train_lcm_distill_sd_wds",
        f"{TEACHER} --unet_time_cond_proj_dim 8",
        true={"schedule .* will end at step 9 of 18": UNSCALED_SCHEDULE},
    ),
    "lcm_distillation_lora": diffusers(
        "consistency_distillation/train_lcm_distill_lora_sd_wds",
        f"{TEACHER} --lora_rank 4 --loss_type huber",
        "constant",
    ),
    "llada": Script(
        "diffusers/examples/discrete_diffusion/train_llada2.py",
        """--model_name_or_path llama --use_dummy_data --num_dummy_samples 64 --max_length 16 --prompt_length 4
        --block_length 4 --max_train_steps 18 --gradient_accumulation_steps 2 --lr_warmup_steps 2 --output_dir out""",
        true={
            "schedule .* ended after 9 ": UNSCALED_SCHEDULE,
            "every rank trains on the same samples": "The dataset ignores the index, and all ranks have one seed.",
        },
    ),
    # This one is a variant of transformers' run_glue_no_trainer.py.
    "semantic_search": Script(
        "peft/examples/feature_extraction/peft_lora_embedding_semantic_search.py",
        """--model_name_or_path bert-base-cased --dataset_name products --use_peft --per_device_train_batch_size 4
        --gradient_accumulation_steps 2 --output_dir out --seed 0""",
        true={"zero_grad discards the gradients of 1 of the 2": "It calls model.zero_grad() on every micro-batch."},
    ),
    "peft_dreambooth": diffusers(
        "lora_dreambooth/train_dreambooth", f"{SD} {INSTANCE} --use_lora --no_tracemalloc", checkout="peft"
    ),
    "sft": trl(
        "installed/trl/scripts/sft",
        "--dataset_name sentences --eval_strategy steps --eval_steps 6",
        resume="--resume_from_checkpoint out/checkpoint-10",
    ),
    "sft_lora": trl(
        "installed/trl/scripts/sft", "--dataset_name sentences --use_peft --optim adafactor --lr_scheduler_type cosine"
    ),
    "dpo": trl("installed/trl/scripts/dpo", "--dataset_name preferences --optim rmsprop"),
    "kto": trl("installed/trl/scripts/kto", "--dataset_name preferences --lr_scheduler_type inverse_sqrt"),
    "reward": trl("installed/trl/scripts/reward", "--dataset_name preferences --max_grad_norm 0"),
    "grpo": trl("installed/trl/scripts/grpo", f"{ROLLOUTS} --num_iterations 2 --beta 0.04"),
    "rloo": trl("installed/trl/scripts/rloo", f"{ROLLOUTS} --use_peft"),
    "ppo": trl(
        "trl/examples/scripts/ppo/ppo",
        """--dataset_name prompts --sft_model_path llama --reward_model_path reward --max_steps -1 --total_episodes 96
        --num_ppo_epochs 2 --num_mini_batches 2 --response_length 4 --num_sample_generations 0 --warmup_steps 0
        --per_device_eval_batch_size 50 --save_strategy no""",
        error="Some tensors share memory|is_distributed_loading_by_transformers",
        true={"rank_exited: .* at step 28, ppo_trainer.py": "The final save_model fails, with or without us."},
    ),
    "gkd": trl(
        "trl/examples/scripts/gkd", "--dataset_name chats --teacher_model_name_or_path teacher --max_new_tokens 4"
    ),
}


def start(forker, script, more, folder, options):
    source, _, rest = script.path.partition("/")
    root = Path(importlib.util.find_spec("trl").origin).parents[1]
    path = root / rest if source == "installed" else options.checkouts / script.path
    arguments = [path, *shlex.split(f"{script.options} {more}")]
    # TRL's examples run on the TRL of their checkout, which still has PPO.
    env = {
        "SWEEP_LIBRARY": str(options.checkouts / "trl") * (source == "trl"),
        "SWEEP_UPSTREAM": "1" * options.upstream,
    }
    if not options.torchrun:
        return forker.start(JOB, folder, env=env, args=arguments, store="torchrun")
    torchrun = [
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    return launch([[sys.executable, "-m", *torchrun, JOB, *arguments]], folder, environment(folder) | env)


def findings_of(outcome):
    """Each report, and each line of ours that belongs to none."""
    reports = [f"{each['kind']}: {each['summary']}" for each in outcome.reports]
    lines = dict.fromkeys(re.findall(r"\bsafe_accelerate(?::| -) (.*)", outcome.output))
    # A long summary is printed on several lines.
    return reports + [line for line in lines if not any(line in each for each in reports)]


def run(forker, name, script, more, folder, options):
    """Prints the result of one run, and returns whether it passes."""
    (steps := folder / "steps").write_text("")
    began = time.monotonic()
    outcome = start(forker, script, more, folder, options).finish(DEADLINE, with_bugs=True)
    counts = Counter(steps.read_text().splitlines())
    taken = " + ".join(f"{count} {optimizer.split()[0]}" for optimizer, count in counts.items())
    print(f"{name:32} exit {outcome.codes}  {time.monotonic() - began:4.0f} s  steps: {taken or 0}")
    (folder.parent / f"{name}.log").write_text(outcome.output)
    if (reports := folder / "safe_accelerate_reports").exists():
        reports.rename(folder.parent / f"{name} reports")
    has_ended_as_usual = set(outcome.codes) == {0} or (script.error and re.search(script.error, outcome.output))
    passes = bool(counts and has_ended_as_usual and not outcome.hung)
    if not passes:
        print("    FAILED:", *outcome.output.splitlines()[-25:], sep="\n        ")
    for finding in findings_of(outcome):
        reason = next((reason for pattern, reason in script.true.items() if re.search(pattern, finding)), None)
        print(f"    {finding}\n        {f'True: {reason}' if reason else 'NOT KNOWN TO BE TRUE'}")
        passes &= reason is not None
    sys.stdout.flush()
    return passes


def sweep(scratch, options):
    """Returns the names of the runs that fail."""
    (data := scratch / "data").mkdir(parents=True)
    forker, failed = Forker(WARM, environment(data) | {"HF_HOME": str(scratch / "home")}), []
    forker.start(DATA, data, ranks=1).finish(DEADLINE).assert_finished()
    for name in options.only:
        script = SCRIPTS[name]
        (folder := scratch / name).mkdir()
        for each in data.iterdir():
            (folder / each.name).symlink_to(data / script.folders.get(each.name, each.name))
        runs = {name: ""} | ({f"{name}, resumed": script.resume} if script.resume else {})
        failed += [title for title, more in runs.items() if not run(forker, title, script, more, folder, options)]
    return failed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkouts", type=Path, help="a folder that holds accelerate/, diffusers/, peft/ and trl/")
    parser.add_argument("--only", nargs="+", choices=SCRIPTS, default=list(SCRIPTS), metavar="NAME")
    parser.add_argument("--upstream", action="store_true", help="run the scripts without safe_accelerate")
    parser.add_argument("--torchrun", action="store_true", help="start the ranks with torchrun, which is slower")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="a new folder for the logs, reports and outputs")
    options = parser.parse_args()
    options.checkouts = options.checkouts.resolve()
    with tempfile.TemporaryDirectory() as scratch:
        failed = sweep((options.keep or Path(scratch)).resolve(), options)
    if failed:
        sys.exit(f"These fail: {'; '.join(failed)}")
    print(f"All {len(options.only)} scripts pass.")


if __name__ == "__main__":
    main()
