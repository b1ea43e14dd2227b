"""The processes behind `python train.py`: a run trains in this one, and each job of a sweep in a child.

A child starts with no memory, compile state or W&B run from earlier jobs, and Lightning, which starts further ranks
from `sys.argv`, sees one job's overrides instead of the whole sweep.
"""

import json
import math
import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.errors import CompactHydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from capstan.commands.imports import import_libraries
from capstan.config.extras import require_extras
from capstan.config.resume import with_saved_settings
from capstan.recipe import offer_recipe
from capstan.refusal import refusals, say
from capstan.run import STOP_SIGNALS, exits_after_the_run
from capstan.text import quote_if_needed, text_override

_PARENT = "CAPSTAN_PARENT_PID"
_failed_jobs: list[int] = []


class JobFailed(CompactHydraException):
    """Hydra goes on to the next job, and prints this without a traceback."""


def launch(main: Callable[[], object]) -> None:
    """Run Hydra's `main` on the command line."""
    offer_recipe()
    with refusals():
        require_extras(sys.argv[1:])
    sys.argv[1:] = [quote_if_needed(argument) for argument in sys.argv[1:]]
    if _PARENT in os.environ:
        threading.Thread(target=_stop_when_orphaned, args=(int(os.environ[_PARENT]),), daemon=True).start()
    os.environ[_PARENT] = str(os.getpid())
    try:
        main()
    except KeyboardInterrupt:
        raise SystemExit(128 + signal.SIGINT) from None
    finally:
        if _failed_jobs:
            say(f"Failed jobs: {', '.join(map(str, _failed_jobs))}")
    if _failed_jobs:  # Optuna's sweeper returns normally after failed trials
        raise SystemExit(1)


def run_job(train: Callable[[DictConfig, Sequence[str]], float], cfg: DictConfig, script: str) -> float:
    """Train one config and return its validation loss."""
    if HydraConfig.get().mode == RunMode.MULTIRUN:
        return _run_child(script, _unnamed(cfg))
    exits_after_the_run.set()
    import_libraries()
    with refusals():
        cfg = with_saved_settings(cfg, str(HydraConfig.get().job.config_name), list(HydraConfig.get().overrides.task))
        return train(cfg, [sys.executable, *sys.argv])


def _unnamed(cfg: DictConfig) -> list[str]:
    """Which of W&B's `name` and `group` the user has left to the sweep."""
    if not str(OmegaConf.select(cfg, "logger._target_")).endswith(".WeightsAndBiases"):
        return []
    variables = {"name": "WANDB_NAME", "group": "WANDB_RUN_GROUP"}
    return [key for key, variable in variables.items() if cfg.logger.get(key) is None and not os.environ.get(variable)]


def _run_child(script: str, unnamed: Sequence[str]) -> float:
    hydra = HydraConfig.get()
    runtime: Any = OmegaConf.to_container(hydra.runtime)  # unresolved: Hydra has resolved the folder's name once
    folder = Path(runtime["output_dir"])
    overrides = [override for override in hydra.overrides.task if not override.startswith("run_dir=")]
    name = ",".join(override for override in overrides if _varies(override)) or f"job {hydra.job.num}"
    command = [sys.executable, script, f"--config-name={hydra.job.config_name}"]
    for source in hydra.runtime.config_sources:
        if source.provider == "command-line":
            command.append(f"--config-dir={source.path}")
        if source.provider == "main" and Path(source.path) != Path(script).resolve().with_name("configs"):
            command.append(f"--config-path={source.path}")
    command += [*overrides, text_override("run_dir", folder), "hydra.mode=RUN"]
    command += [text_override(f"++logger.{key}", name if key == "name" else folder.parent.name) for key in unnamed]

    environment = {key: value for key, value in os.environ.items() if key != "WANDB_RUN_ID"}  # one W&B run a job
    code, stop = _wait_and_forward_signals(command, environment | {_PARENT: str(os.getpid())})
    if stop == signal.SIGUSR2 and callable(requeue := signal.getsignal(stop)):
        requeue(stop, None)  # submitit's handler, which had to wait until the job had saved
    if stop:
        again = [argument for argument in sys.argv if not argument.startswith(("run_dir=", "resume="))]
        again = [sys.executable, *again, text_override("run_dir", folder.parent), "resume=auto"]
        say(f"The sweep was stopped. To go on with all its jobs:\n  {shlex.join(again)}")
        raise SystemExit(128 + stop)
    if code:
        _failed_jobs.append(hydra.job.num)
        message = f"Job {hydra.job.num} ({name}) failed with exit code {code}."
        say(message)
        raise JobFailed(message)
    loss = json.loads((folder / "summary.json").read_text(encoding="utf-8")).get("val/loss")
    return math.nan if loss is None else loss


def _varies(override: str) -> bool:
    """Whether a job's override comes from the sweep: it does unless the command line gives its key one value."""
    key, _, value = override.partition("=")
    typed = [argument.partition("=")[2] for argument in sys.argv[1:] if argument.partition("=")[0] == key]
    return not typed or (typed[-1] != value and ("," in typed[-1] or "(" in typed[-1]))


def _wait_and_forward_signals(command: list[str], environment: dict[str, str]) -> tuple[int, int]:
    """The child's exit code, and the stop signal that came meanwhile (0 for none)."""
    stop = 0
    child = subprocess.Popen(command, env=environment)

    def forward(number: int, _frame: object) -> None:
        nonlocal stop
        stop = stop or number
        child.send_signal(number)

    previous = {number: signal.signal(number, forward) for number in STOP_SIGNALS}
    try:
        code = child.wait()
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    return code, stop


def _stop_when_orphaned(parent: int) -> None:
    """A job or a rank whose parent was killed stops as on SIGTERM, instead of holding its GPU."""
    while os.getppid() == parent:
        time.sleep(1)
    os.kill(os.getpid(), signal.SIGTERM)
