"""Code that we did not write: it must train to the same bits, and a hang planted in it must be named."""

import re
from pathlib import Path

import accelerate
import pytest
from harness import Forker

pytest.importorskip("peft")

LANGUAGE_MODEL = """
        import hashlib, transformers
        set_seed(0)
        config = transformers.GPT2Config(vocab_size=32, n_positions=8, n_embd=16, n_layer=1, n_head=2)
        config.bos_token_id = config.eos_token_id = 0
        model = transformers.GPT2LMHeadModel(config)
        data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(32, (48, 8))]
        def bug(step):
            return os.environ.get("BUG") and step == 3 and rank == 0
        def finish(tensors):
            bits = b"".join(each.detach().numpy().tobytes() for each in [*tensors, torch.get_rng_state()])
            print(f"checksum {rank} {hashlib.sha256(bits).hexdigest()}")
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
        options = dict(use_cpu=True, per_device_train_batch_size=4, num_train_epochs=2, report_to=[], disable_tqdm=True)
        arguments = transformers.TrainingArguments("out", save_steps=5, ddp_find_unused_parameters=False, **options)
        trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=[Preview()])
        trainer.train()
        finish(model.parameters())
    """,
    "LoRA": """
        import peft
        a = start()
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True))
        model, optimizer = a.prepare(model, torch.optim.AdamW(model.parameters()))"""
    + LOOP.format(bug="a.gather_for_metrics(batch['labels'])")
    + "        finish(model.parameters())",
    "FSDP2": """
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import DTensor
        a = start()
        mesh = init_device_mesh("cpu", (2,))
        for module in (model.transformer.h[0], model):
            fully_shard(module, mesh=mesh)
        assert all(isinstance(each, DTensor) for each in model.parameters())
        optimizer = a.prepare(torch.optim.AdamW(model.parameters()))"""
    + LOOP.format(bug="model(**batch)")
    + "        finish(each.full_tensor() for each in model.parameters())",
}


@pytest.fixture(scope="module")
def forker():
    forker = Forker(["transformers.trainer", "transformers.models.gpt2.modeling_gpt2", "peft"])
    yield forker
    forker.close()


@pytest.mark.parametrize("name", PROGRAMS)
def test_same_bits_and_a_planted_hang(run, name):
    source = LANGUAGE_MODEL + PROGRAMS[name]
    upstream, guarded = run(source, upstream=True), run(source, STRICT="1")
    upstream.assert_finished()
    guarded.assert_healthy()
    checksums = [sorted(re.findall(r"checksum \d \w+", outcome.output)) for outcome in (upstream, guarded)]
    assert len(checksums[0]) == 2
    assert checksums[0] == checksums[1]
    run(source.replace("# planted", "# culprit"), env={"BUG": 1}).assert_stopped("collective_mismatch")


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
