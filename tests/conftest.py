"""What every test shares: no W&B traffic, and Triton's interpreter where there is no GPU."""

import gc
import importlib.util
import os
import tempfile
from dataclasses import replace

import pytest
import torch
from hypothesis import settings

from tests import forks, quick_python

os.environ["WANDB_ERROR_REPORTING"] = "false"
os.environ["WANDB_MODE"] = "offline"
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    # Inductor would import torch in new processes: one for each instruction set that it tries, and a pool of workers.
    os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    if "PYTEST_XDIST_WORKER" not in os.environ and not torch.cuda.is_available():  # CUDA does not survive a fork
        folder = tempfile.TemporaryDirectory(prefix="forks-")
        os.environ[forks.FOLDER] = folder.name
        config.add_cleanup(folder.cleanup)


@pytest.fixture(scope="session", autouse=True)
def quick_interpreter():
    """Triton's interpreter patches its language at every call inside a kernel. Once a launch and module will do.

    It also checks each integer operation for overflow, and then drops the answer unless it is debugging.
    """
    if torch.cuda.is_available() or not importlib.util.find_spec("triton"):
        return
    from triton.runtime.interpreter import GridExecutor, InterpretedFunction, interpreter_builder

    options = interpreter_builder.options
    interpreter_builder.options = replace(options, sanitize_overflow=options.debug)
    patched, launch, call = set(), GridExecutor.__call__, InterpretedFunction.__call__

    def launching(kernel, *arguments, **named):
        patched.clear()
        return launch(kernel, *arguments, **named)

    def calling(function, *arguments, **named):
        if function.fn.__module__ in patched:
            return function.rewrite()(*arguments, **named)
        patched.add(function.fn.__module__)
        return call(function, *arguments, **named)

    GridExecutor.__call__, InterpretedFunction.__call__ = launching, calling


@pytest.fixture(scope="session", autouse=True)
def quick_configs():
    quick_python.build_each_config_once()


def pytest_collection_finish(session):
    quick_python.collect_less_often()


def pytest_unconfigure(config):
    gc.unfreeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    if item.get_closest_marker("kernel") and not importlib.util.find_spec("triton"):
        pytest.skip("needs Triton")
    if item.get_closest_marker("hopper") and torch.cuda.is_available() and torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs a Hopper GPU, or none")


@pytest.fixture
def device():
    """Where kernels run: the GPU if there is one, else the CPU through the interpreter."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture
def gpu_rounding(monkeypatch):
    """The interpreter rounds wrongly to fp8 and bf16, and multiplies bf16 as integers. Make it do as a GPU does."""
    import triton.language as tl
    from triton.runtime import interpreter

    dtypes = {"fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2, "bf16": torch.bfloat16, "fp32": torch.float32}
    dot = interpreter.InterpreterBuilder.create_dot

    def convert(values, source, target, mode):
        converted = torch.tensor(values).view(dtypes[source.name]).to(dtypes[target.name])
        return converted.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[converted.itemsize]).numpy()

    def wide(builder, x):
        return builder.create_fp_to_fp(x, tl.float32, None) if x.dtype.is_fp8() else builder.cast_impl(x, tl.float32)

    def wide_dot(builder, a, b, *rest):
        return dot(builder, wide(builder, a), wide(builder, b), *rest)

    monkeypatch.setattr(interpreter, "_convert_float", convert)
    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", wide_dot)
