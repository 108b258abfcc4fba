import safe_accelerate

# One rank of a random healthy job that saves. Its plan, made by differential.py, is the first argument.
# Only the main rank has habits, and all that it prints and writes follows from the plan.

import json
import os
import queue
import shutil
import subprocess
import sys
import tarfile
import threading
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration, set_seed

plan = json.loads(sys.argv[1])
rank, style, limit = int(os.environ.get("RANK", 0)), plan["style"], plan["limit"]
for descriptor in (1, 2):
    os.dup2(os.open(f"rank {rank} descriptor {descriptor}", os.O_WRONLY | os.O_CREAT), descriptor)
kept, threads, children, uploads, step = [], [], [], queue.Queue(), 0


def listed(folder):
    """Less the files that another rank may be writing at this moment."""
    return sorted(name for name in os.listdir(folder) if not name.startswith(("random_states", "rng_state")))


def note_the_path(folder):
    Path("out/newest.txt").write_text(folder)


def link_to_it(folder):
    os.symlink(os.path.relpath(folder, "out"), "out/newest.tmp")
    os.replace("out/newest.tmp", "out/newest")


def link_from_it(folder):
    if not os.path.lexists(link := os.path.join(folder, "base")):
        os.symlink(os.path.relpath("base.json", folder), link)


def give_a_file_a_second_name(folder):
    torch.save(torch.full((2**20 + 9,), float(step)), path := os.path.join(folder, "served.pt"))
    if not os.path.exists("served.pt"):
        os.link(path, "served.pt")


def give_files_to_a_group(folder):
    torch.save(step, os.path.join(folder, "shared.pt"))
    for name in {"shared.pt", "optimizer.bin"}.intersection(os.listdir(folder)) if step == 2 else ():
        os.chmod(os.path.join(folder, name), 0o640)
        if os.geteuid() == 0:
            os.chown(os.path.join(folder, name), 1234, 4321)


def keep_a_history(folder):
    with open(os.path.join(folder, "history.txt"), "a") as file:
        print(step, file=file)


def keep_the_old_weights(folder):
    if os.path.exists(weights := os.path.join(folder, "model.safetensors")):
        shutil.copy(weights, weights + ".bak")


def replace_a_subfolder(folder):
    shutil.rmtree(replay := Path(folder, "replay"), ignore_errors=True)
    replay.mkdir()
    for number in range(100 * step):
        (replay / f"{number}.bin").write_bytes(bytes([step]))


def write_an_archive(folder):
    with tarfile.open(os.path.join(folder, "code.tar"), "w") as archive:
        archive.addfile(tarfile.TarInfo(f"step {step}"))


def write_on_a_thread(folder):
    def write(number):
        has_returned.wait()
        torch.save(torch.full((9,), number), os.path.join(folder, "late.pt"))

    threads.append(threading.Thread(target=write, args=[step], daemon=True))
    threads[-1].start()


def stay_in_it(folder):
    """A child has the folder as its working directory, and writes there after the save."""
    children.append(
        subprocess.Popen("read line; echo $line > child.txt", shell=True, cwd=folder, stdin=subprocess.PIPE)
    )


def save_a_model_in_it(folder):
    accelerator.save_model(torch.nn.Linear(3, step), os.path.join(folder, "ema"), safe_serialization=step != 2)


# Each gets the path from a save hook, or from an override of Trainer's `_save`.
HABITS = {
    "keep": kept.append,
    "hand on": uploads.put,
    "list": lambda folder: print(folder, os.path.realpath(folder), listed(folder)),
    "list the parent": lambda folder: print(listed(os.path.dirname(folder))),
    "note": note_the_path,
    "link to it": link_to_it,
    "link from it": link_from_it,
    "hard link": give_a_file_a_second_name,
    "group": give_files_to_a_group,
    "history": keep_a_history,
    "old weights": keep_the_old_weights,
    "subfolder": replace_a_subfolder,
    "archive": write_an_archive,
    "thread": write_on_a_thread,
    "child": stay_in_it,
    "command": lambda folder: os.system(f"echo {step} > '{folder}/command.txt'"),
    "model": save_a_model_in_it,
    "file": lambda folder: accelerator.save([step], os.path.join(folder, "extra.pkl")),
    "file outside": lambda _: accelerator.save([step], "out/best.pt"),
}
has_returned = threading.Event()


def during_save(folder):
    has_returned.clear()
    for name in plan["habits"] if rank == 0 else ():
        HABITS[name](os.fspath(folder))


def after_save():
    has_returned.set()
    while threads:
        threads.pop().join()
    while children:
        children.pop().communicate(b"%d\n" % step)
    accelerator.wait_for_everyone()
    while not uploads.empty():
        shutil.copytree(uploads.get(), f"bucket/{step}", symlinks=True)
    if rank == 0:
        print([os.path.isdir(each) for each in kept], sorted(os.listdir("out")))
    accelerator.wait_for_everyone()


def rotate(keep):
    folders = sorted(Path("out").glob("step_*"), key=lambda each: int(each.name.split("_")[1]))
    for old in folders[: max(len(folders) - keep, 0)] if rank == 0 else ():
        shutil.rmtree(old)


def save(model):
    if style == "rotates first" and limit:
        rotate(limit - 1)
        accelerator.wait_for_everyone()
    if style == "model":
        os.makedirs("out/model", exist_ok=True)
        during_save("out/model")
        accelerator.wait_for_everyone()  # Every rank writes the index of the shards.
        accelerator.save_model(model, "out/model", max_shard_size=["1KB", "1GB"][step % 2])
    elif rank == 0 or not plan["main only"]:
        print(accelerator.save_state("out/latest" if style == "latest" else f"out/step_{step}"))
    after_save()
    if style == "rotates afterwards" and limit:
        rotate(limit)


def loop():
    global accelerator, step
    config = ProjectConfiguration("out", automatic_checkpoint_naming=style == "numbered", total_limit=limit)
    accelerator = Accelerator(cpu=True, project_config=config)
    model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Linear(16, 16))
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    accelerator.register_save_state_pre_hook(lambda models, weights, folder: during_save(folder))
    for step in range(1, 5):  # noqa: B007
        accelerator.backward(model(torch.ones(2, 16)).sum())
        optimizer.step()
        save(model)
    if style in ("numbered", "latest") and not plan["main only"]:
        accelerator.load_state(None if style == "numbered" else "out/latest", map_location="cpu")
    return model


def train():
    global accelerator
    import transformers

    class Model(torch.nn.Linear):
        def forward(self, features):
            return {"loss": super().forward(features).square().mean()}

    class Own(transformers.Trainer):
        def _save(self, output_dir=None, state_dict=None):
            global step
            step = self.state.global_step
            super()._save(output_dir, state_dict)
            during_save(output_dir)

        def _save_checkpoint(self, model, trial):
            super()._save_checkpoint(model, trial)
            after_save()

        def log(self, *_, **__):
            """It would print the time taken."""

    transformers.logging.set_verbosity_error()  # Its warning about modification times depends on the load.
    options = {"max_steps": 4, "save_steps": 1, "save_total_limit": limit, "report_to": [], "disable_tqdm": True}
    arguments = transformers.TrainingArguments("out", use_cpu=True, ddp_find_unused_parameters=False, **options)
    trainer = Own(Model(16, 16), arguments, train_dataset=[{"features": torch.ones(16)}] * 256)
    accelerator = trainer.accelerator
    trainer.train()
    print(transformers.trainer_utils.get_last_checkpoint("out"))
    return trainer.model


set_seed(plan["seed"])
os.makedirs("out", exist_ok=True)
Path("base.json").touch()
print("finished with", sum(each.sum().item() for each in (train() if style == "Trainer" else loop()).parameters()))
accelerator.wait_for_everyone()
accelerator.end_training()
