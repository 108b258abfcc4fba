"""`nox --list` shows the sessions. Each sets up its own environment."""

import nox

nox.options.sessions = ["tests"]
nox.options.default_venv_backend = "virtualenv"
nox.options.reuse_venv = "yes"

TORCH = "torch==2.13.0"
# The simulator is compiled against CUDA's headers, which must match the runtime that torch brings.
CUDA_TORCH = {
    "2.14": ["torch==2.14.1", "nvidia-cuda-crt==13.0.88", "nvidia-cuda-cccl==13.0.85"],
    "2.16": ["torch==2.16.0", "nvidia-cuda-crt==13.2.86", "nvidia-cuda-cccl==13.3.5.0.6"],
}
# Python, torch, accelerate. The tests session covers the pinned torch with the latest accelerate.
MATRIX = [
    nox.param("3.10", "torch==2.5.1", "accelerate==0.32.1", id="oldest"),
    nox.param("3.11", "torch==2.7.1", "accelerate", id="torch-2.7"),
    nox.param("3.11", "torch==2.10.0", "accelerate", id="torch-2.10"),
    nox.param("3.11", TORCH, "accelerate==1.2.0", id="middle"),
    nox.param("3.11", "torch==2.16.0", "accelerate", id="torch-2.16"),
    nox.param("3.13", "torch", "accelerate", id="newest"),
    nox.param("3.14", "torch==2.10.0", "accelerate", id="python-3.14"),
]


def install(session, extra, *more, torch=(TORCH,)):
    # Most of what is installed is never imported, so modules are compiled on first use.
    session.env["PYTHONDONTWRITEBYTECODE"] = ""
    session.install("--no-compile", *torch)  # first and alone, or pip would fetch the newest
    session.install("--no-compile", "-e", f".[{extra}]", *more)


def simulate(session, *arguments):
    session.run("tests/simulated_gpu/run", f"{session.bin}/python", *arguments, external=True)


def sweep(session, name):
    session.run("python", "-m", f"sweeps.{name}", *session.posargs, env={"PYTHONPATH": "tests"})


def test_on_gpus(session, torch, marks="gpu and not upstream"):
    install(session, "test", torch=CUDA_TORCH[torch])
    pytest = ["-m", "pytest", "-q", *session.posargs]
    count = session.run("python", "-c", "import torch; print(torch.cuda.device_count())", silent=True, stderr=None)
    if has_gpus := int(count or 0) > 0:
        session.run("python", *pytest, "-m", f"{marks} and not simulated")
    simulate(session, *pytest, "-n", "6", "-m", f"{marks} and simulated" if has_gpus else marks)


@nox.session
def demo(session):
    """Train a small UNet, watch a planted bug hang upstream and be diagnosed, and watch a killed job be rescued."""
    install(session, "demo")
    session.run("python", "examples/demo.py")


@nox.session
def tests(session):
    """ruff, strict mypy, import-linter, then pytest. Arguments go to pytest."""
    install(session, "test")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    session.run("lint-imports", "--no-cache")
    session.run("pytest", "-q", "-n", "10", *session.posargs)


@nox.session
def gpu(session):
    """The GPU tests, on both of torch 2.14's NCCL backends: on real GPUs if there are any, else on simulated ones."""
    test_on_gpus(session, "2.14")


@nox.session
def bench(session):
    """Measure against upstream and its debug switches."""
    install(session, "test", "matplotlib", "ravex==0.10.1", "nvidia-resiliency-ext==0.4.1")
    session.run("python", "benchmarks/run.py", *session.posargs)


@nox.session
def bench_nccl(session):
    """Measure on simulated GPUs how soon a hang is named, and what the link probe adds to a start."""
    install(session, "test", torch=CUDA_TORCH["2.14"])
    simulate(session, "benchmarks/run.py", "--only", "nccl", *session.posargs)


@nox.session
def soak(session):
    """Run 1,000 healthy and 1,000 faulty random jobs under load, and kill 200 in a save."""
    install(session, "test")
    sweep(session, "soak")


@nox.session
def soak_nccl(session):
    """Run 200 healthy and 200 faulty random jobs on each NCCL backend, on simulated GPUs."""
    install(session, "test", torch=CUDA_TORCH["2.14"])
    session.env["PYTHONPATH"] = "tests"
    simulate(session, "-m", "sweeps.soak", "--jobs=200", "--nccl", *session.posargs)


@nox.session
def kill_points(session):
    """Kill each rank at every file event of a save, with and without the import, and restart the job."""
    install(session, "test")
    sweep(session, "kill_points")


@nox.session
def preemptions(session):
    """Interrupt a Trainer job at 150 seeded moments and resume it; have torchrun restart a job 30 times."""
    install(session, "test")
    sweep(session, "preemptions")


@nox.session
def resumes(session):
    """Interrupt 300 random jobs up to three times, and compare each with its uninterrupted twin."""
    install(session, "test")
    sweep(session, "resumes")


@nox.session
def differential(session):
    """Run 1,000 random healthy jobs with and without the import, and compare all that a user could see."""
    install(session, "test")
    sweep(session, "differential")


@nox.session
def real_scripts(session):
    """Run TRL's SFTTrainer and diffusers' train_unconditional.py unedited, through kills, hangs and preemptions."""
    install(session, "test", "datasets", "tensorboard", "trl", torch=("torch==2.14.1", "torchvision==0.29.1"))
    sweep(session, "real_scripts")


@nox.session
def other_peoples_scripts(session):
    """Run 44 training scripts of accelerate, diffusers, PEFT and TRL unedited, and fail on a false finding."""
    libraries = ["datasets", "tensorboard", "trl", "evaluate", "timm", "schedulefree", "prodigyopt", "braceexpand"]
    install(session, "test", *libraries, "webdataset==0.2.86", torch=("torch==2.14.1", "torchvision==0.29.1"))
    sweep(session, "other_peoples_scripts")


@nox.session
def injection(session):
    """Make each function that the watchdog calls raise, and then block, in a hung job."""
    install(session, "test")
    sweep(session, "injection")


@nox.session
def deepspeed(session):
    """Train under DeepSpeed on CPU ranks. It compiles an extension, so it needs a C++ compiler."""
    install(session, "test", "deepspeed")
    env = {"JOB_DEADLINE": "300", "TORCH_EXTENSIONS_DIR": str(session.cache_dir / "extensions")}  # It is built once.
    session.run("pytest", "-q", "-k", "DeepSpeed", "--timeout=900", env=env)


@nox.session
def slurm(session):
    """Run examples/train.sbatch on a Slurm of one node. It needs Debian's slurmctld, slurmd, slurm-client and munge."""
    install(session, "test")
    session.run("pytest", "-q", "-m", "slurm", "tests/slurm", *session.posargs)


@nox.session(tags=["matrix"])
@nox.parametrize("python,torch,accelerate", MATRIX)
def matrix(session, torch, accelerate):
    """The tests on other versions. Those that need diffusers or transformers skip."""
    session.install("--upgrade", torch, accelerate, "hypothesis", "pytest", "pytest-timeout", "pytest-xdist")
    session.install("-e", ".")
    session.run("pytest", "-q", "-n", "4", "-m", "not gpu and not slurm", *session.posargs)


@nox.session(tags=["matrix"])
def upstream(session):
    """The tests that show what happens without us, with the model libraries that some of them need."""
    install(session, "test")
    session.run("pytest", "-q", "-n", "4", "-m", "upstream and not gpu", *session.posargs)


@nox.session(tags=["matrix"])
def matrix_gpu(session):
    """The GPU tests on torch 2.16, whose only NCCL backend is nccl2."""
    test_on_gpus(session, "2.16", "gpu")
