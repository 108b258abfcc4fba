"""`nox -s demo`, `tests`, `bench`, `soak`, `deepspeed` and `matrix`. Each sets up its own environment."""

import nox

nox.options.sessions = ["tests"]
nox.options.default_venv_backend = "virtualenv"
nox.options.reuse_venv = "yes"

TORCH = "torch==2.13.0"
# Python, torch, accelerate. The tests session covers the pinned torch with the latest accelerate.
MATRIX = [
    nox.param("3.10", "torch==2.5.1", "accelerate==0.32.1", id="oldest"),
    nox.param("3.11", "torch==2.7.1", "accelerate", id="torch-2.7"),
    nox.param("3.11", "torch==2.10.0", "accelerate", id="torch-2.10"),
    nox.param("3.11", TORCH, "accelerate==1.2.0", id="middle"),
    nox.param("3.13", "torch", "accelerate", id="newest"),
]


def install(session, extra, *more):
    session.install(TORCH)  # first and alone, or pip would fetch the newest
    session.install("-e", f".[{extra}]", *more)


@nox.session
def demo(session):
    """Train a small UNet, then watch a planted bug hang upstream and be diagnosed."""
    install(session, "demo")
    session.run("python", "examples/demo.py")


@nox.session
def tests(session):
    """ruff, strict mypy, then pytest. Arguments go to pytest."""
    install(session, "test")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    session.run("pytest", "-q", "-n", "4", *session.posargs)


@nox.session
def bench(session):
    """Measure against upstream and its debug switches."""
    install(session, "test", "matplotlib")
    session.run("python", "benchmarks/run.py", *session.posargs)


@nox.session
def soak(session):
    """Run 1,000 healthy and 1,000 faulty random jobs under load."""
    install(session, "test")
    session.run("python", "tests/soak.py", *session.posargs)


@nox.session
def deepspeed(session):
    """Train under DeepSpeed on CPU ranks. It compiles an extension, so it needs a C++ compiler."""
    install(session, "test", "deepspeed")
    session.run(
        "pytest", "-q", "tests/test_downstream.py", "-k", "DeepSpeed", "--timeout=900", env={"JOB_DEADLINE": "300"}
    )


@nox.session
@nox.parametrize("python,torch,accelerate", MATRIX)
def matrix(session, torch, accelerate):
    """The tests on other versions. Those that need diffusers or transformers skip."""
    session.install("--upgrade", torch, accelerate, "hypothesis", "pytest", "pytest-timeout", "pytest-xdist")
    session.install("-e", ".")
    session.run("pytest", "-q", "-n", "4", *session.posargs)
