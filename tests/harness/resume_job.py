import safe_accelerate  # noqa: F401

# A job in many shapes that can be stopped and resumed: `resume_job.py SHAPE FIRST STOP LAST`. SHAPE is JSON.
# It loads step FIRST unless that is 0, saves at step STOP, and ends at step LAST. Each rank writes what it has trained
# on, and a digest of its weights, to a file.

import hashlib
import json
import os
import random
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.utils import set_seed
from torch.utils.data import DataLoader, DistributedSampler

DEFAULTS = {
    # How the script gets back to its batch: skip, continue, replay (`continue` from the first epoch on), stateful,
    # again (it does not), or trainer.
    "goes_on": "skip",
    "saves": "after",  # after or before a step's training, after a break, or on the main rank
    "loader": "prepared",  # or plain, dispatched, stream
    "samples": 8,  # in an epoch, for each rank
    "batch": 2,
    "accumulation": 1,
    "workers": 0,
    "noise": "",  # the generators with which samples are augmented
    "dropout": 0.1,
    "seed": 0,
    "width": 8,
    "precision": "no",
    "start_method": None,
    "has_extra_sample": False,
    "is_persistent": False,
    "is_seedable": False,
    "is_sharded": False,
    "is_compiled": False,
    "has_generator": False,
    "sets_epoch": False,
    "evaluates": False,  # before each save
    "shuffles": True,
    "device": "cpu",
    "stops": [],
}
shape = SimpleNamespace(**DEFAULTS | json.loads(sys.argv[1]))
first, stop, last = map(int, sys.argv[2:5])
rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
DRAWS = {"t": lambda: torch.rand(()).item(), "n": lambda: np.random.rand(), "p": lambda: random.random()}


def sample(index, noise):
    return {"index": index, "features": torch.full((4,), index / 50 + sum(DRAWS[each]() for each in noise))}


class Samples(torch.utils.data.Dataset):
    def __init__(self, count, noise=""):
        self.count, self.noise = count, noise

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return sample(index, self.noise)


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, count, noise):
        self.count, self.noise, self.epoch = count, noise, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        order = random.Random(self.epoch).sample(range(self.count), self.count)
        return (sample(index, self.noise) for index in (order[worker.id :: worker.num_workers] if worker else order))


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        linear, width = torch.nn.Linear, shape.width
        self.body = torch.nn.Sequential(linear(4, width), torch.nn.Dropout(shape.dropout), linear(width, width))
        self.head, self.seen = linear(width, 3), []

    def forward(self, index, features):
        if self.training:
            self.seen.append(index.tolist())
        return {"loss": self.head(self.body(features)).float().square().mean()}


def make_loader(dataset, generator):
    options = {"num_workers": shape.workers, "persistent_workers": shape.is_persistent, "generator": generator}
    options |= {"multiprocessing_context": shape.start_method}
    if shape.loader == "plain" and size > 1:
        return DataLoader(dataset, shape.batch, sampler=DistributedSampler(dataset, size, rank), **options)
    return DataLoader(dataset, shape.batch, shuffle=shape.shuffles and isinstance(dataset, Samples), **options)


def with_a_loop(model, dataset):
    config = {"use_seedable_sampler": shape.is_seedable, "dispatch_batches": shape.loader == "dispatched" or None}
    config |= {"use_stateful_dataloader": True} if shape.goes_on == "stateful" else {}
    plugin = {}
    if shape.is_sharded:
        from accelerate import FullyShardedDataParallelPlugin

        plugin = {"fsdp_plugin": FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type="SHARDED_STATE_DICT")}
    a = Accelerator(
        cpu=shape.device == "cpu",
        mixed_precision=shape.precision,
        gradient_accumulation_steps=shape.accumulation,
        dataloader_config=DataLoaderConfiguration(**config),
        **plugin,
    )
    generator = torch.Generator().manual_seed(5) if shape.has_generator else None
    loader, held_out = make_loader(dataset, generator), make_loader(Samples(2 * size), generator)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step / 50))
    wrapped, optimizer, schedule = a.prepare(model, optimizer, schedule)
    wrapped = torch.compile(wrapped, backend="eager") if shape.is_compiled else wrapped
    if shape.loader != "plain":
        loader, held_out = a.prepare(loader, held_out)
    batches_in_epoch = -(-dataset.count // (shape.batch * size))
    steps_in_epoch = -(-batches_in_epoch // shape.accumulation)

    def evaluate():
        model.eval()
        with torch.no_grad():
            list(held_out if shape.evaluates else ())
        model.train()

    def save():
        evaluate()
        if shape.saves != "main" or a.is_main_process:
            a.save_state(f"checkpoint-{stop}")

    if first:
        a.load_state(f"checkpoint-{first}", **{"map_location": "cpu"} if shape.device == "cpu" else {})
    first_epoch, steps_to_skip = divmod(first, steps_in_epoch)
    done, to_skip = first, steps_to_skip * shape.accumulation
    if shape.goes_on == "replay":
        first_epoch, to_skip = 0, first_epoch * batches_in_epoch + to_skip
    to_skip *= shape.goes_on not in ("again", "stateful")
    has_saved = not stop
    for epoch in range(first_epoch, 1000):
        if hasattr(loader.sampler, "set_epoch") and shape.loader == "plain":
            loader.sampler.set_epoch(epoch)
        elif shape.sets_epoch and shape.loader != "plain":
            loader.set_epoch(epoch)
        is_skipping = shape.goes_on == "skip" and first and epoch == first_epoch
        batches, to_skip = (a.skip_first_batches(loader, to_skip), 0) if is_skipping else (loader, to_skip)
        for batch in batches:
            if (to_skip := to_skip - 1) >= 0:
                continue
            if shape.saves == "before" and done == stop and not has_saved:
                a.save_state(f"checkpoint-{stop}")
                has_saved = True
            if done == last:
                return a
            with a.accumulate(wrapped):
                a.backward(wrapped(**{name: each.to(a.device) for name, each in batch.items()})["loss"])
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
            done += a.sync_gradients
            if a.sync_gradients and done == stop and shape.saves == "break" and done == last:
                break
            if a.sync_gradients and done in shape.stops and shape.saves != "before":
                save() if done == stop else evaluate()
            if a.sync_gradients and done == last and shape.saves != "before":
                return a
        if done == stop == last and shape.saves == "break":
            save()
            return a
    raise AssertionError("the loop never came to its last step")


def with_trainer(model, dataset):
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Stops(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_save, control.should_training_stop = state.global_step == stop, state.global_step == last

    settings = {"use_cpu": shape.device == "cpu", "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
    settings |= {"dataloader_num_workers": shape.workers, "dataloader_persistent_workers": shape.is_persistent}
    settings |= {"per_device_train_batch_size": shape.batch, "gradient_accumulation_steps": shape.accumulation}
    settings |= {"ddp_find_unused_parameters": False, "fp16": shape.precision == "fp16", "dataloader_pin_memory": False}
    settings |= {"ddp_backend": "gloo"} if size > 1 and shape.device == "cpu" else {}
    arguments = TrainingArguments(".", max_steps=100, learning_rate=0.01, seed=shape.seed or 0, **settings)
    trainer = Trainer(model, arguments, train_dataset=dataset, callbacks=[Stops()])
    trainer.train(resume_from_checkpoint=f"checkpoint-{first}" if first else None)
    return trainer.accelerator


def main():
    if shape.seed is None:
        random.seed()
        np.random.seed()
    else:
        set_seed(shape.seed)
    count = shape.samples * size + shape.has_extra_sample
    model, dataset = Model(), (Stream if shape.loader == "stream" else Samples)(count, shape.noise)
    accelerator = (with_trainer if shape.goes_on == "trainer" else with_a_loop)(model, dataset)
    weights = [getattr(each, "to_local", each.detach)().detach().cpu().numpy().tobytes() for each in model.parameters()]
    result = {"seen": model.seen, "weights": hashlib.sha1(b"".join(weights)).hexdigest()}
    Path(f"result-{rank}.json").write_text(json.dumps(result))
    accelerator.wait_for_everyone()
    accelerator.end_training()
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
