"""The same bugs under Trainer, and with the schedules and saves of transformers and diffusers."""

import pytest
from harness import Forker, needs, programs
from harness.training_bugs import JOB, schedule

pytestmark = [needs("peft")]
TRAINER = """
        import peft
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)  {first}
        class Clears(transformers.TrainerCallback):
            def on_substep_end(self, *_, model, **__):
                {second}
        {change}
        arguments = transformers.TrainingArguments(
            "out", use_cpu=on_cpu, ddp_backend="gloo" if on_cpu else None, report_to=[], save_strategy="no",
            max_steps=5, per_device_train_batch_size=2, gradient_accumulation_steps=2, disable_tqdm=True,
        )
        transformers.Trainer(model, arguments, None, data, optimizers=(optimizer, None), callbacks=[Clears()]).train()
        dist.destroy_process_group()
"""
LORA = "model = peft.get_peft_model(model, peft.LoraConfig(r=2, fan_in_fan_out=True))"
UNDER_TRAINER = {
    "lora_A": programs.LANGUAGE_MODEL + TRAINER.format(first="# culprit", second="pass", change=LORA),
    "1 of the 2 backward passes": programs.LANGUAGE_MODEL
    + TRAINER.format(first="", second="model.zero_grad()  # culprit", change=""),
}


@pytest.fixture(scope="module")
def forker():
    return Forker(programs.WITH_LIBRARIES)


@pytest.mark.parametrize("says", UNDER_TRAINER)
def test_under_trainer(run, says):
    (outcome := run(UNDER_TRAINER[says])).assert_finished()
    assert outcome.report["kind"] == "training_bug" and says in outcome.report["summary"], outcome.output


@pytest.mark.parametrize("library", ["transformers", pytest.param("diffusers", marks=needs("diffusers"))])
def test_a_librarys_cosine_that_rises_again(run, library):
    source = schedule("get_cosine_schedule_with_warmup(optimizer, 4, length)")
    outcome = run(JOB.format(f"from {library}.optimization import *\nMENDED = False\n{source}"))
    assert "ended after 20" in outcome.report["summary"], outcome.output


def test_save_pretrained_with_a_wrappers_names(run):
    outcome = run(programs.LANGUAGE_MODEL + """
        a = start()
        def loads_back(folder):
            return type(model).from_pretrained(folder).transformer.wpe.weight.equal(model.transformer.wpe.weight)
        compiled = torch.compile(model)
        model.save_pretrained("wrong", state_dict=compiled.state_dict())  # culprit
        model.save_pretrained("right", state_dict=a.unwrap_model(compiled, keep_torch_compile=False).state_dict())
        model.transformer.h[0].compile()
        model.save_pretrained("part")
        assert (loads_back("wrong"), loads_back("right"), loads_back("part")) == (False, True, True)
    """, ranks=1)  # fmt: skip
    outcome.assert_finished()
    assert outcome.report["kind"] == "checkpoint_fault" and "_orig_mod.transformer" in outcome.report["summary"]
