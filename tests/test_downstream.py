"""Code that we did not write: it must train to the same bits, and a hang planted in it must be named."""

import importlib.util
from pathlib import Path

import accelerate
import pytest
from harness import Forker
from harness.gpus import start_on_gpus

pytest.importorskip("peft")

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
            bits = b"".join(each.detach().cpu().numpy().tobytes() for each in [*tensors, torch.get_rng_state()])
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


@pytest.fixture(scope="module")
def forker():
    forker = Forker(["transformers.trainer", "transformers.models.gpt2.modeling_gpt2", "peft"])
    yield forker
    forker.close()


def skip_unless_installed(name):
    if name == "DeepSpeed" and not importlib.util.find_spec("deepspeed"):
        pytest.skip("needs deepspeed, which `nox -s deepspeed` installs")


@pytest.mark.parametrize("name", PROGRAMS)
def test_same_bits_and_a_planted_hang(run, name):
    skip_unless_installed(name)
    source = LANGUAGE_MODEL + PROGRAMS[name]
    run(source, STRICT="1").assert_same_bits(run(source, upstream=True))
    run(source.replace("# planted", "# culprit"), env={"BUG": 1}).assert_stopped("collective_mismatch")


@pytest.mark.gpu
@pytest.mark.timeout(300)
@pytest.mark.parametrize("name", PROGRAMS | PLUGINS)
def test_the_same_on_nccl(script, name):
    skip_unless_installed(name)
    source = LANGUAGE_MODEL + (PROGRAMS | PLUGINS)[name].replace("# planted", "# culprit")
    paths, env = [script(source) for _ in range(3)], {"ON_GPU": "1", "CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
    arms = {"SAFE_ACCELERATE": "0"}, {"SAFE_ACCELERATE_STRICT": "1"}, {"BUG": "1"}
    jobs = [start_on_gpus(path, 2, env | arm) for path, arm in zip(paths, arms, strict=True)]
    upstream, guarded, planted = (job.finish() for job in jobs)
    guarded.assert_same_bits(upstream)
    planted.assert_stopped("collective_mismatch")
    planted.assert_names_culprits(paths[2])


# Its other scripts need GPUs: on CPU ranks they fail or hang without us.
@pytest.mark.parametrize("name", ["test_script", "test_sync", "test_ops", "test_cli"])
def test_accelerates_own_scripts_pass_wherever_they_pass_without_us(forker, tmp_path, name):
    path = Path(accelerate.__file__).parent / "test_utils" / "scripts" / f"{name}.py"
    runner = tmp_path / "runner.py"
    runner.write_text("import runpy; runpy.run_module('safe_accelerate.run', run_name='__main__')")
    outcomes = []
    for command in ([path], [runner, path]):
        (folder := tmp_path / str(len(command))).mkdir()
        job = forker.start(command[0], folder, env={"ACCELERATE_USE_CPU": "1"}, args=command[1:])
        outcomes.append(outcome := job.finish(seconds=80))
        if len(command) == 1 and set(outcome.codes) != {0}:
            pytest.skip(f"it fails on CPU ranks without us: {outcome.output.splitlines()[-1][:100]}")
    outcomes[1].assert_finished()
    assert not outcomes[1].reports, outcomes[1].output


@pytest.mark.gpu
@pytest.mark.timeout(300)
@pytest.mark.parametrize("name", ["test_script", "test_sync", "test_ops", "test_distributed_data_loop"])
def test_accelerates_own_scripts_on_nccl(script, name):
    path = Path(accelerate.__file__).parent / "test_utils" / "scripts" / f"{name}.py"
    runner = "import runpy; runpy.run_module('safe_accelerate.run', run_name='__main__')"
    jobs = [start_on_gpus(script(runner, prelude=""), 2, {"SAFE_ACCELERATE": on}, [path]) for on in "01"]
    upstream, guarded = (job.finish() for job in jobs)
    if set(upstream.codes) != {0}:
        pytest.skip(f"it fails here without us: {upstream.output.splitlines()[-1][:100]}")
    guarded.assert_finished()
    assert not guarded.reports, guarded.output
