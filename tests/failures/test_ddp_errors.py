"""DDP's errors get their parameters' names and this script's switch, and the advice ends each error."""

import pytest
from harness import Forker, needs, programs

MODEL = """
from functools import partial
from accelerate import DistributedDataParallelKwargs as Kwargs
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint
ON_CPU = not torch.cuda.is_available()
class Nested(torch.autograd.Function):  # a checkpoint of the script's own
    @staticmethod
    def forward(ctx, layer, x):
        ctx.layer, ctx.x = layer, x.detach().requires_grad_()
        return layer(x)
    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            ctx.layer(ctx.x).backward(gradient)
        return None, ctx.x.grad
class Net(torch.nn.Module):
    # DDP's numbering differs from that of parameters() in each of these ways.
    _ddp_params_and_buffers_to_ignore = ("ignored.weight", "ignored.bias", "scale")
    def __init__(self, run):
        super().__init__()
        self.scale, self.run, self.calls = torch.nn.Parameter(torch.ones(1)), run, 0
        self.frozen, self.ignored, self.a, self.tied, self.b, self.c = (torch.nn.Linear(4, 4) for _ in range(6))
        self.frozen.requires_grad_(False)
        self.tied = self.a
    def forward(self, x):
        self.calls += 1
        return self.run(self, x, self.scale)
def train(run, *, own=False, before=id, after=id, loss=lambda out, net: out.sum(), compiled=False, **options):
    a = Accelerator(cpu=ON_CPU, kwargs_handlers=[Kwargs(**options)])
    before(net := Net(run).to(a.device))
    other, model = a.prepare(torch.nn.Linear(4, 4)), DDP(net, **options) if own else a.prepare(net)
    model = torch.compile(model, backend="eager") if compiled else model
    after(net)
    for _ in range(3):
        a.backward(other(x := torch.ones(2, 4, device=a.device)).sum())
        result = loss(model(x), net)
        a.backward(result)
skips_b = lambda m, x, s: m.c(m.a(x)) * s
uses_all = lambda m, x, s: m.c(m.b(m.a(x))) * s
"""
# A job reports only its first uncaught error, so these are caught and described as the report would describe them.
CHECK = """
def check(job, says, *fixes, never="$^"):
    import re
    from safe_accelerate.failures import errors
    try:
        job()
    except RuntimeError as error:
        cause = errors._describe(error).cause
    text = f"{cause.detail}\\n{cause.advice}"
    assert re.search(says, text, re.DOTALL) and not re.search(never, text), text
    for fix in fixes:
        job(**fix)
"""
CASES = (
    MODEL
    + CHECK
    + """
freeze_b = lambda net: net.b.requires_grad_(False)
find, plain = {"find_unused_parameters": True}, {"find_unused_parameters": False}
B = "to b.weight, b.bias in Net\\n"
check(partial(train, skips_b), B + ".*`prepare`.*Kwargs.find_unused", find, {"before": freeze_b}, never="reent")
check(partial(train, skips_b, own=True), B + ".*=True` to DistributedDataParallel", find, never="Kwargs")
check(partial(train, uses_all, after=freeze_b), B + "They were frozen after", find, {"before": freeze_b})
varies = lambda m, x, s: (skips_b if m.calls > 1 else uses_all)(m, x, s)
check(partial(train, varies, static_graph=True), "static_graph=False, find_unused", find | {"static_graph": False})

def saving(run):
    return lambda reentrant=True, **more: train(partial(run, partial(checkpoint, use_reentrant=reentrant)), **more)
new = {"reentrant": False}
twice = lambda save, m, x, s: m.c(save(m.b, save(m.b, m.a(x)))) * s
check(saving(twice), r"^b\\.\\w+ in Net.*more than one place.*use_reentrant=False", new)
once = lambda save, m, x, s: save(m.c, m.a(x)) * s
check(saving(once), B + ".*find_unused_parameters=True.*and also pass `use_reentrant=False`", new | find)
check(partial(saving(once), **find), r"^c\\.\\w+ in Net.*cannot see into it", new)
check(partial(train, partial(twice, Nested.apply)), "static_graph=True", plain | {"static_graph": True})
outside = lambda out, net: out.sum() + net.b(out).sum()
inside = {"run": lambda m, x, s: m.b(skips_b(m, x, s)), "loss": lambda out, net: out.sum()}
check(partial(train, run=skips_b, loss=outside, **find), r"^b\\..*compute that part inside", inside)
two_passes = lambda out, net: (out[0].sum().backward(retain_graph=True), out[0].sum() + out[1].sum())[1]
two_heads = lambda m, x, s: (skips_b(m, x, s), m.b(x))
added = {"loss": lambda out, net: out[0].sum() + out[1].sum()}
check(partial(train, two_heads, loss=two_passes), "add up their losses", added, never="find_unused")

# The side result is no output of forward, and the loss uses nothing else.
aside = lambda m, x, s: (setattr(m, "side", skips_b(m, x, s)), m.b(m.side))[1]
zero = {"loss": lambda out, net: net.side.sum() + 0 * out.sum()}
check(partial(train, aside, loss=lambda out, net: net.side.sum(), **find), B + ".*is on already", zero)

first = lambda save, m, x, s: m.c(m.a(save(m.b, x))) * s  # This comes last, since torch's warning is remembered.
check(saving(first), B + ".*would only hide that", new)
dist.destroy_process_group()
"""
)
RANKS_DIFFER = (
    MODEL
    + """
skips_c = lambda m, x, s: m.b(m.a(x)) * s
train([skips_b, skips_c][rank], compiled=True)
"""
)
TRAINER = (
    CHECK
    + """
import peft, transformers
from functools import partial
KIND = "activation" if hasattr(transformers.TrainingArguments, "activation_checkpointing") else "gradient"
def train(reentrant=True, **options):
    config = transformers.GPT2Config(vocab_size=32, n_positions=8, n_embd=16, n_layer=1, n_head=2)
    config.add_cross_attention, config.use_cache = True, False  # which no batch uses
    lora = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
    model = peft.get_peft_model(transformers.GPT2LMHeadModel(config), lora)
    model.enable_input_require_grads()
    options |= {f"{KIND}_checkpointing": True, f"{KIND}_checkpointing_kwargs": {"use_reentrant": reentrant}}
    options |= dict(max_steps=3, report_to=[], disable_tqdm=True, save_strategy="no", remove_unused_columns=False)
    arguments = transformers.TrainingArguments("out", use_cpu=not torch.cuda.is_available(), **options)
    data = [{"input_ids": ids, "labels": ids} for ids in torch.arange(384).view(48, 8) % 32]
    transformers.Trainer(model, arguments, train_dataset=data).train()
both = {"ddp_find_unused_parameters": True, "reentrant": False}
switch = KIND + '_checkpointing_kwargs={"use_reentrant": False}` to TrainingArguments'
says = "crossattention.c_attn.lora_A.*`ddp_find_unused_parameters=True` to TrainingArguments, and also pass `" + switch
check(partial(train, ddp_find_unused_parameters=False), says, both, never="Kwargs")
check(partial(train, ddp_find_unused_parameters=True), r"^\\S+h.0.attn.c_attn.lora_B.*" + switch)
dist.destroy_process_group()
"""
)


def assert_each_rank_names_its_own(outcome):
    outcome.assert_stopped("rank_exited")
    states = [each["state"] for each in outcome.report["ranks"]]
    assert states == ["no gradient: b.weight, b.bias", "no gradient: c.weight, c.bias"], outcome.output
    assert outcome.codes == [1, 1] and outcome.output.count("RuntimeError: Expected to have finished reduction") == 2


def test_each_cause_is_named_and_its_advice_works(run):
    run(CASES).assert_healthy()


def test_ranks_that_miss_different_gradients_in_a_compiled_model(run):
    assert_each_rank_names_its_own(run(RANKS_DIFFER))


@needs("peft")
@pytest.mark.parametrize("forker", [Forker(programs.WITH_LIBRARIES)], ids=["libraries"])
def test_trainer_is_told_its_own_arguments(run):
    (outcome := run(TRAINER)).assert_finished()
    assert not outcome.reports, outcome.output


@pytest.mark.upstream
def test_upstream_gives_only_numbers(run):
    outcome = run(RANKS_DIFFER, upstream=True)
    assert "did not receive grad for rank 0: 3 4" in outcome.output and "b.weight" not in outcome.output
