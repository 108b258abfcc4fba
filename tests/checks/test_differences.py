"""Models, seeds, data and replicas that differ between ranks, by accident or on purpose."""

import pytest

MODEL = "torch.nn.ModuleDict({'body': torch.nn.Linear(4, 4), 'head': torch.nn.Linear(4, 4)})"
TRAINING = """
        class Net(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.body, self.norm, self.head = torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 1)
            def forward(self, x):
                return self.head(self.norm(self.body(x))).square().mean()
            def loss(self, x):
                return self.head(self.body(x)).square().mean()
        def prepared():
            model = Net()
            return a.prepare(model, torch.optim.AdamW(model.parameters(), lr=0.01))
        def batch():
            return torch.randn(8, 4)
        def update(loss, optimizer):
            a.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
"""


@pytest.mark.parametrize(
    ("change", "tensor"),
    [
        ("model['head'].double()", "head.weight"),
        ("model['head'].bias.requires_grad_(False)", "head.bias"),
        ("model['head'].register_buffer('scale', torch.ones(1))", "head.scale"),
        ("model['body'].bias = None", "body.bias"),
    ],
)
def test_a_model_mismatch_raises_on_every_rank_however_late_one_is(run, change, tensor):
    outcome = run(f"""
        a, model = start(), {MODEL}
        if rank == 1:
            {change}
        time.sleep(3 * (rank == 2))
        before = dist.group.WORLD._get_sequence_number_for_group()
        try:
            a.prepare(model)  # culprit
        except safe_accelerate.SafeAccelerateError as error:
            print("raised", error.report["tensor"], dist.group.WORLD._get_sequence_number_for_group() - before)
        a.wait_for_everyone()
        a.end_training()
    """, ranks=3)  # fmt: skip
    outcome.assert_finished()
    assert outcome.output.count(f"raised {tensor} 0") == 3
    assert (outcome.report["kind"], outcome.report["suspects"]) == ("model_mismatch", [1])


def test_models_that_ddp_does_not_pair_up_may_differ(run):
    run("""
        import copy
        from torch.nn.parallel import DistributedDataParallel as DDP
        a, model = start(), torch.nn.Linear(4, 4)
        model.register_buffer("own", torch.ones(1 + rank))
        wrapped = DDP(model, broadcast_buffers=False)
        if rank == 0:
            copy.deepcopy(wrapped)
        groups = [dist.new_group([0, 1]), dist.new_group([2])]
        DDP(torch.nn.Linear(4, 4 + rank // 2), process_group=groups[rank // 2])
        a.wait_for_everyone()
        a.end_training()
    """, ranks=3).assert_healthy()  # fmt: skip


DIFFERENCES = {
    "seed_mismatch": """
        set_seed([5, 5, 99][rank])  # culprit
        a.wait_for_everyone()
    """,
    "data_mismatch": """
        a.prepare(torch.utils.data.DataLoader(range(20 + (rank == 2))))  # culprit
        a.wait_for_everyone()
    """,
    "replica_drift": """
        model, optimizer = prepared()
        for step in range(12):
            if step == 4 and rank == 2:
                model.module.head.weight.data[0, 3] += 1e-6
            update(model(batch()), optimizer)
    """,
}


@pytest.mark.parametrize("kind", DIFFERENCES)
@pytest.mark.parametrize("strict", [False, True])
def test_a_difference_warns_once_or_raises_on_every_rank(run, kind, strict):
    outcome = run(f"{TRAINING}\n        a = start(){DIFFERENCES[kind]}    a.end_training()", ranks=3, STRICT=strict)
    assert (outcome.report["kind"], outcome.report["suspects"]) == (kind, [2])
    assert outcome.output.count("Full report") == 1
    assert outcome.codes == [70 if strict else 0] * 3
    assert outcome.output.count("SafeAccelerateError: ") == (3 if strict else 0)


@pytest.mark.parametrize("strict", [False, True])
def test_what_one_rank_does_alone_is_not_compared(run, strict):
    run("""
        a = start()
        def reseed(seed):
            set_seed(seed)
        for epoch in range(3):
            if rank == 0:
                reseed(777)
                a.prepare(torch.utils.data.DataLoader(range(3))) if epoch == 0 else None
            a.wait_for_everyone()
            reseed(epoch)
            a.prepare(torch.utils.data.DataLoader(range(9)))
        a.end_training()
    """, ranks=3, STRICT=strict).assert_healthy()  # fmt: skip


@pytest.mark.parametrize(
    ("step", "says"),
    [
        ("loss = model.module(batch())  # culprit", "unwrapped model"),
        ("loss = model.module.loss(batch())  # culprit", "unwrapped model"),
        (
            "held.append(a.no_sync(model)); held[-1].__enter__()  # culprit\n            loss = model(batch())",
            "no_sync",
        ),
    ],
)
def test_drift_names_the_line_that_kept_gradients_apart(run, step, says):
    outcome = run(f"""{TRAINING}
        a, held = start(), []
        torch.manual_seed(rank)  # Adam's first step has only signs, which may agree by chance
        model, optimizer = prepared()
        for step in range(12):
            {step}
            update(loss, optimizer)
        a.end_training()
    """)
    outcome.assert_finished()
    assert outcome.report["tensor"] == "body.weight"
    assert says in outcome.report["advice"]


def test_drift_under_stochastic_rounding_is_said_to_be_that_and_stops_nothing(run):
    source = f"""{TRAINING}
        a = start()
        model, optimizer = prepared()
        optimizer.optimizer.bf16_stochastic_round = True  # as in torchao
        for step in range(3):
            model.module.head.bias.data += rank * 1e-6
            update(model(batch()), optimizer)
        a.end_training()
    """
    (outcome := run(source, STRICT=1)).assert_finished()
    assert "stochastic" in outcome.report["advice"]


def test_drift_that_begins_late_is_found(run):
    outcome = run(f"""{TRAINING}
        a = start()
        model, optimizer = prepared()
        for step in range(501):
            if step == 200 and rank:
                model.module.head.bias.data += 1
            update(model(batch()), optimizer)
        a.end_training()
    """)
    assert outcome.report["summary"] == "replicas differ before optimizer step 500: head.bias"


@pytest.mark.parametrize(
    "training",
    [
        """
        a = start(gradient_accumulation_steps=3, mixed_precision="bf16")
        model, optimizer = prepared()
        for step in range(40):
            with a.accumulate(model):
                update(model(batch()), optimizer)
        """,
        """
        import copy
        from torch.utils.checkpoint import checkpoint
        Net.forward = lambda self, x: checkpoint(self.head, self.norm(self.body(x)), use_reentrant=False).sum()
        a = start()
        model, optimizer = prepared()
        average = copy.deepcopy(model.module)
        for step in range(12):
            update(model(batch()), optimizer)
            for kept, new in zip(average.parameters(), model.parameters()) if rank == 0 else ():
                kept.data.lerp_(new.data, 0.1)
        """,
        """
        a = start()
        pairs = [prepared(), prepared()]
        for step in range(24):
            for model, optimizer in pairs[: 1 + step % 2]:
                update(model(batch()), optimizer)
        """,
        """
        a = start()
        model, optimizer = prepared()
        for step in range(12):
            update(model(batch()), optimizer)
            if step == 3:
                a.save_state("checkpoint")
                a.wait_for_everyone()
            if step == 6:
                a.load_state("checkpoint")
        """,
        """
        from accelerate.local_sgd import LocalSGD
        a = start()
        model, optimizer = prepared()
        with LocalSGD(a, model, local_sgd_steps=7) as local:
            for step in range(12):
                update(model(batch()), optimizer)
                local.step()
        """,
        """
        a = start()
        model, optimizer = prepared()
        for epoch in range(3):
            with model.join():
                for step in range(3 + rank):
                    update(model(batch()), optimizer)
        """,
    ],
    ids=["accumulation and bf16", "checkpointing and EMA", "two models", "resume", "LocalSGD", "uneven inputs"],
)
def test_every_detector_is_quiet_on_healthy_training(run, training):
    around = """
        set_seed(3, device_specific=True)
        a.prepare(torch.utils.data.DataLoader(torch.randn(8, 4), shuffle=True))
        a.wait_for_everyone()
        a.end_training()
    """
    run(TRAINING + training + around, STRICT="1").assert_healthy()


@pytest.mark.parametrize("strict", [False, True])
def test_slurm_tasks_that_each_run_alone(forker, script, strict):
    path = script("Accelerator()  # culprit")
    env = {"SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_ID": 0, "SLURM_JOB_ID": 8, "SAFE_ACCELERATE_STRICT": strict}
    jobs = [forker.start(path, path.parent, 1, env | {"SLURM_PROCID": rank}) for rank in range(2)]
    outcomes = [job.finish() for job in jobs]
    assert [outcome.codes for outcome in outcomes] == [[70 if strict else 0]] * 2
    assert outcomes[-1].report["kind"] == "launch_mismatch"
    outcomes[-1].assert_names_culprits(path)
