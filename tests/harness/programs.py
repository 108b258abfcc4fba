"""What test jobs begin with, and training scripts on code that we did not write. With BUG set, each has a hang."""

import importlib.util
import re
from pathlib import Path

import accelerate
import pytest

MODULES = ["transformers.trainer", "transformers.models.gpt2.modeling_gpt2", "peft"]
# What the parent of a job on Trainer imports. All such tests name the same, and so share that parent.
LIBRARIES = [*MODULES, "diffusers.models.modeling_utils"]
LIBRARIES = [name for name in LIBRARIES if importlib.util.find_spec(name.partition(".")[0])]
WITH_LIBRARIES = ["safe_accelerate", *LIBRARIES]
PRELUDE = """\
import safe_accelerate
import ctypes, os, signal, subprocess, sys, threading, time
from datetime import timedelta
import torch
import torch.distributed as dist
from accelerate import Accelerator, InitProcessGroupKwargs, PartialState
from accelerate.utils import set_seed
rank = int(os.environ.get("RANK", 0))
def start(timeout=None, **options):
    handlers = [InitProcessGroupKwargs(backend="gloo", timeout=timedelta(seconds=timeout))] if timeout else []
    return Accelerator(cpu=True, kwargs_handlers=handlers, **options)
def work(seconds):  # at a third of a core, which leaves the rest to other tests
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        used = time.thread_time()
        while time.thread_time() < used + 0.03:
            sorted(map(str, range(2000)))
        time.sleep(0.06)
"""
LANGUAGE_MODEL = """
        import hashlib, transformers
        on_cpu = "ON_GPU" not in os.environ
        torch.use_deterministic_algorithms(True)
        set_seed(0)
        config = transformers.GPT2Config(vocab_size=32, n_positions=8, n_embd=16, n_layer=1, n_head=2)
        config.bos_token_id = config.eos_token_id = 0
        model = transformers.GPT2LMHeadModel(config)
        data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(32, (48, 8))]
        def bug(step):
            return os.environ.get("BUG") and step == 3 and rank == 0
        def finish(tensors):
            tensors = [each.detach().cpu() for each in tensors]  # This waits for a simulated GPU's queued dropout.
            bits = b"".join(each.numpy().tobytes() for each in [*tensors, torch.get_rng_state()])
            print(f"checksum {rank} {hashlib.sha256(bits).hexdigest()}\\n", end="")
            dist.destroy_process_group()
"""
LOOP = """
        for step, batch in enumerate(a.prepare(torch.utils.data.DataLoader(data, batch_size=4, shuffle=True))):
            a.backward(model(**batch).loss)
            optimizer.step()
            optimizer.zero_grad()
            if bug(step):
                {bug}  # planted
            a.wait_for_everyone()
"""
PROGRAMS = {
    "Trainer": """
        class Preview(transformers.TrainerCallback):
            def on_step_end(self, args, state, control, **_):
                if bug(state.global_step):
                    trainer.evaluate(data)  # planted
        options = dict(per_device_train_batch_size=4, num_train_epochs=2, report_to=[], disable_tqdm=True)
        options.update(use_cpu=on_cpu, save_steps=5, ddp_find_unused_parameters=False)
        arguments = transformers.TrainingArguments("out", **options)
        trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=[Preview()])
        trainer.train()
        finish(model.parameters())
    """,
    "LoRA": """
        import peft
        a = Accelerator(cpu=on_cpu)
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True))
        model, optimizer = a.prepare(model, torch.optim.AdamW(model.parameters()))"""
    + LOOP.format(bug="a.gather_for_metrics(batch['labels'])")
    + "        finish(model.parameters())",
    "FSDP2": """
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import DTensor
        a = Accelerator(cpu=on_cpu)
        mesh = init_device_mesh(a.device.type, (2,))
        for module in (model.transformer.h[0], model):
            fully_shard(module, mesh=mesh)
        assert all(isinstance(each, DTensor) for each in model.parameters())
        optimizer = a.prepare(torch.optim.AdamW(model.parameters()))"""
    + LOOP.format(bug="model(**batch)")
    + "        finish(each.full_tensor() for each in model.parameters())",
    "DeepSpeed": """
        from accelerate import DeepSpeedPlugin
        if on_cpu:
            PartialState(cpu=True)  # Accelerator(cpu=True) would drop the plugin
        plugin = DeepSpeedPlugin(zero_stage=2)
        plugin.deepspeed_config["train_micro_batch_size_per_gpu"] = 4
        plugin.deepspeed_config["zero_optimization"].update(reduce_bucket_size=10**5, allgather_bucket_size=10**5)
        a = Accelerator(deepspeed_plugin=plugin)
        model, optimizer = a.prepare(model, torch.optim.AdamW(model.parameters()))
        assert type(model).__name__ == "DeepSpeedEngine" and a.num_processes == 2"""
    + LOOP.format(bug="a.gather_for_metrics(batch['labels']).tolist()")
    + "        finish(model.parameters())",
}
# accelerate sets this up only on GPUs.
PLUGINS = {
    "FSDP2 plugin": """
        from accelerate import FullyShardedDataParallelPlugin as Plugin
        a = Accelerator(fsdp_plugin=Plugin(fsdp_version=2, auto_wrap_policy="transformer_based_wrap"))
        model, optimizer = a.prepare(model, torch.optim.AdamW(model.parameters()))"""
    + LOOP.format(bug="model(**batch).loss.item()")
    + "        finish(each.full_tensor() for each in model.parameters())",
}


def source_of(name):
    if name == "DeepSpeed" and not importlib.util.find_spec("deepspeed"):
        pytest.skip("needs deepspeed, which `nox -s deepspeed` installs")
    return LANGUAGE_MODEL + (PROGRAMS | PLUGINS)[name]


def assert_passes_as_upstream(forker, tmp_path, name, env):
    """One of accelerate's own test scripts."""
    path = Path(accelerate.__file__).parent / "test_utils" / "scripts" / f"{name}.py"
    runner = tmp_path / "runner.py"
    runner.write_text("import runpy; runpy.run_module('safe_accelerate.run', run_name='__main__')")

    def run(script, *args):
        (folder := tmp_path / script.stem).mkdir()
        return forker.start(script, folder, env=env, args=args).finish(seconds=120)

    if set((outcome := run(runner, path)).codes) != {0} and set((alone := run(path)).codes) != {0}:
        pytest.skip(f"it fails here without us: {alone.output.splitlines()[-1][:100]}")
    outcome.assert_finished()
    assert not outcome.reports, outcome.output


SHARDED_SAVES = """\
        config, digest = a.project_configuration, lambda: sum(each.sum().item() for each in local_parameters())
        local_parameters = lambda: [getattr(each, "to_local", each.detach)() for each in model.parameters()]
        config.set_directories("out")
        config.automatic_checkpoint_naming, config.total_limit = os.environ["STYLE"] == "numbered", 1
        if os.environ["ATTEMPT"] == "2":  # Looking for the folder would race with a rank that is already saving.
            a.load_state(None if config.automatic_checkpoint_naming else "out/latest")
            print(f"loaded {rank} {digest()}\\n", end="")
        else:
            for _ in range(2):
                a.save_state("out/latest")
            print(f"saved {rank} {digest()}\\n", end="")
            a.backward(model(**batch).loss)
            optimizer.step()
            a.register_save_state_pre_hook(lambda *_: rank == int(os.environ["VICTIM"]) and os.kill(os.getpid(), 9))
            a.save_state("out/latest")
            a.wait_for_everyone()
"""
SHARDED_KILLS = [("numbered", 0), ("latest", 0), ("latest", 1)]


def assert_restarts_after_a_kill(forker, script, name, style, victim, env=None):
    """The hook that kills a rank runs once all shards have been written, so every one of them has to go back."""
    path = script(source_of(name).replace("        finish(", SHARDED_SAVES + "        finish("))
    env = (env or {}) | {"STYLE": style, "VICTIM": victim}
    killed, again = (
        forker.start(path, path.parent, 2, env | {"ATTEMPT": attempt}, store="torchrun").finish() for attempt in (1, 2)
    )
    assert killed.codes[victim] == -9, killed.output
    again.assert_finished()
    saved, loaded = re.findall(r"saved (\d \S+)", killed.output), re.findall(r"loaded (\d \S+)", again.output)
    assert len(saved) == 2 and sorted(saved) == sorted(loaded), killed.output + again.output
    assert not list(path.parent.glob(".*"))
