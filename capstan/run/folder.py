"""A run's folder and what every run puts in it: config.yaml, summary.json, and its record in each checkpoint."""

import errno
import fcntl
import itertools
import os
import shlex
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

import torch
from omegaconf import OmegaConf

from capstan.refusal import Refusal, say
from capstan.run.code import code_record, write_diff
from capstan.run.edits import carry_edits, training_source
from capstan.run.overfitting import Best, table_warning
from capstan.run.parallel.agreement import agree_on_start
from capstan.run.storage.checkpoint_io import FORMAT_VERSION
from capstan.run.storage.files import atomic_file, set_aside
from capstan.run.storage.logs import Row, to_json
from capstan.text import escape, flatten, text_override
from data.batches import split_step
from model.checks.flops import count_parameters, sequence_flops

FILES = ("config.yaml", "summary.json", "metrics.jsonl", "samples.jsonl", "loss.png")


class RunFolder:
    """`path=None` asks for a new folder under outputs/. With `unique`, a name that is taken gets a suffix.

    `config` is only kept, to be written down. `trainer` is the `RunTrainer` that trains in the folder.
    """

    def __init__(self, path: Path | None, config: dict[str, Any], unique: bool = False) -> None:
        self.path = path or Path("outputs") / time.strftime("%Y-%m-%d_%H-%M-%S")
        self.config = config
        self.command: list[str] = []
        self.estimates: dict[str, str] = {}  # of memory and disk, for the opening summary
        self.notes: list[str] = []  # printed below the opening summary
        self.latest: Row = {}  # the last value of each metric
        self.best = Best()  # in this folder, on the present validation set
        self.is_open = False
        self.code: dict[str, Any] = {}  # which code trains the model
        self.base: dict[str, Any] = {}  # the model that the run began from: see capstan/inference/base.py

        self.resumed: dict[str, Any] | None = None  # the checkpoint, until Lightning has taken it
        self.resumed_from: Path | None = None
        self.earlier_folder: Path | None = None  # of the run that it came from
        self.edited: list[str] = []  # files there that are no longer as the checkpoint has them
        self.branch = False  # that run went on past it
        self.first_step = 0  # steps done before this process
        self.saved_step = 0  # of the newest checkpoint
        self.same_validation = True  # as before the resume
        self._earlier_flops = 0.0  # of the steps before this process
        self._step_flops = 0.0
        self._tokenizer: dict[str, Any] = {}  # its state, which takes a tenth of a second to make
        self._unique = unique or path is None
        self._lock: IO[str] | None = None

    @property
    def in_place(self) -> bool:
        """Whether this is a resume in the folder that the checkpoint came from."""
        return self.earlier_folder is not None and self.earlier_folder.resolve() == self.path.resolve()

    @contextmanager
    def claimed(self, owner: bool) -> Iterator[None]:
        """The `owner`, rank 0, makes the folder and holds it. A new folder that gets nothing is removed again."""
        new = owner and (self._unique or not self.path.exists())
        if owner:
            self._claim()
        try:
            yield
        finally:
            if new and [path.name for path in self.path.iterdir()] == [".lock"]:
                with suppress(OSError):
                    (self.path / ".lock").unlink()
                    self.path.rmdir()
            if self._lock:
                self._lock.close()

    def settle(self, trainer: Any) -> None:
        """The ranks compare notes, and take rank 0's folder: their clocks may have named another."""
        self._step_flops = _step_flops(trainer)
        if self.resumed:
            self._continue_from(self.resumed, trainer)
        self.code = code_record(trainer.module.decoder.config) | self.code
        self.code["training_source"] = training_source(self.config)
        if self.resumed:
            self.notes += carry_edits(self.resumed["capstan"].get("code") or {}, self.code, self.first_step)
        if trainer.is_global_zero and not self._lock:
            self._claim()
        data = trainer.datamodule
        self._tokenizer = data.tokenizer.state()
        view = flatten({"data": data.identity(), **{group: self.config[group] for group in ("model", "loss", "optim")}})
        view["minutes"] = self.config.get("minutes")
        view["trainer.average_weights"] = self.config["trainer"].get("average_weights")
        view |= {"validation": data.valid_identity(), "steps": trainer.max_steps, "step": self.first_step}
        agree_on_start(trainer, view)
        self.config = self.config | {"run_dir": str(self.path)}

    def _continue_from(self, checkpoint: dict[str, Any], trainer: Any) -> None:
        record = checkpoint["capstan"]
        self.first_step = self.saved_step = checkpoint["global_step"]
        self.latest = dict(record["metrics"])
        self._earlier_flops = record.get("flops", self._step_flops * self.first_step)
        if "flops" not in record and self.latest.get("flops"):  # earlier releases kept only the last row's
            self._earlier_flops = self.latest["flops"] * self.first_step / self.latest["step"]

        data = trainer.datamodule
        limit_then, limit = (config["trainer"].get("limit_val_batches") for config in (record["config"], self.config))
        same_batches = record.get("valid_batch_size") in (None, data.valid_batch_size())
        same_part = limit == limit_then and (limit is None or same_batches)
        self.same_validation = same_part and record["valid_data"] == data.valid_identity()
        validates_again = trainer.limit_val_batches and self.first_step < trainer.max_steps
        if self.in_place and (self.same_validation or not validates_again):
            self.best = _saved_best(checkpoint)

    def flops_until(self, step: int) -> float:
        """A running sum, since a resume may change what a step costs."""
        return self._earlier_flops + self._step_flops * (step - self.first_step)

    def _claim(self) -> None:
        stem = self.path.name
        made = False
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            for attempt in itertools.count(2):
                try:
                    self.path.mkdir(exist_ok=not self._unique)
                    break
                except FileExistsError:
                    self.path = self.path.with_name(f"{stem}-{attempt}")
            made = True
            for folder in (self.path, self.path / "checkpoints"):
                if folder.exists() and not os.access(folder, os.W_OK):
                    raise PermissionError(errno.EACCES, "It is read-only", str(folder))
            self._lock = (self.path / ".lock").open("w")
        except OSError as error:
            failed = f"write to {error.filename}" if made else f"make {self.path}"
            advice = "Add run_dir=FOLDER, and the run goes on there." if self.in_place else "Choose another run_dir."
            raise Refusal(f"Could not {failed}: {error.strerror}.\n{advice}") from error
        if not _lock(self._lock, fcntl.LOCK_EX):
            self.notes.append("This file system has no locks, so nothing keeps a second process out of this folder.")

    def open(self, trainer: Any) -> None:
        tokenizer = self._tokenizer.get("json")
        in_the_way = [*FILES, "tokenizer.json"] if tokenizer else FILES
        for name in self.edited if self.in_place else in_the_way:
            if (self.path / name).is_file() and (self.path / name).stat().st_size:
                self.notes.append(f"The {name} that was in this folder is now {set_aside(self.path / name).name}.")
        self.write("config.yaml", as_yaml(self.config))
        if tokenizer:
            self.write("tokenizer.json", tokenizer)
        write_diff(self.path)
        self.is_open = True
        say(self._describe(trainer))

    def write(self, name: str, text: str) -> None:
        with atomic_file(self.path / name) as file:
            file.write(text.encode())

    def _describe(self, trainer: Any) -> str:
        module, data, steps = trainer.module, trainer.datamodule, trainer.max_steps
        sequences, length = data.global_batch_size, data.seq_len
        micro_batches, _ = split_step(sequences, data.batch_size, trainer.world_size)
        device = (
            torch.cuda.get_device_name(module.device) if module.device.type == "cuda" else module.device.type.upper()
        )
        dtype = str(module.compute_dtype).removeprefix("torch.")
        compiled = "compiled" if module.decoder.config.compile else "not compiled"
        lines = {
            "run": str(self.path),
            "parameters": "{:,} ({:,} without lookup tables)".format(*count_parameters(module.decoder)),
            **data.describe(steps, regularised=trainer.module.decoder.config.dropout > 0),
            "steps": f"{steps:,} of {sequences} x {length} tokens, {steps * sequences * length:,} in all",
            "devices": f"{trainer.world_size} x {device}, {micro_batches} micro-batch(es) a step, {dtype}, {compiled}",
            "optimizer": f"{module.optim.label} at {module.optim.lr:g}, {module.optim.describe(steps)}",
            **self.estimates,
            **module.paths,
        }
        notes = self.notes
        if trainer.budget:
            lines["time"] = trainer.budget.describe()
        if trainer.length_is_known:
            notes = [*notes, *self.warnings(trainer)]
        else:
            lines = {key: text for key, text in lines.items() if not key.startswith("epochs")}
            lines["steps"] = f"of {sequences} x {length} tokens, as many as fit in the time"
            lines["optimizer"] = f"{module.optim.label} at {module.optim.lr:g}, with its schedule laid over the time"
        width = max(map(len, lines))
        return "\n".join([*(f"{key:<{width}}  {text}" for key, text in lines.items()), *notes])

    def warnings(self, trainer: Any) -> list[str]:
        """Those that follow from the run's length."""
        has_tables = any(trainer.module.decoder.config.attention.value_embeddings or ())
        warning = table_warning(passes(trainer, trainer.max_steps))
        return [warning] if has_tables and warning else []

    def record(self, trainer: Any) -> dict[str, Any]:
        """A checkpoint's `capstan` entry: plain values only."""
        data = trainer.datamodule
        return {
            "format_version": FORMAT_VERSION,
            "model": trainer.module.decoder.config.to_dict(),
            "tokenizer": self._tokenizer,
            "config": self.config,
            "steps": trainer.max_steps,
            "data": data.identity(),
            "valid_data": data.valid_identity(),
            "valid_batch_size": data.valid_batch_size(),
            "only_conversations": all(rows.documents.store.conversations for rows in data.sources),
            "base": self.base,
            "metrics": self.latest,
            "best": asdict(self.best),
            "flops": self.flops_until(trainer.global_step),
            "time_budget": trainer.budget and asdict(trainer.budget),
            "code": self.code,
        }

    def write_summary(self, trainer: Any, status: str = "running") -> None:
        best = {"best_step": self.best.step, "best_val_loss": self.best.loss} if self.best.step else {}
        summary = self.latest | {
            **best,
            "step": trainer.global_step,
            "steps": trainer.max_steps,
            "status": status,
            **costs(trainer, trainer.global_step),
            "vocab_size": trainer.module.decoder.config.vocab_size,
            "devices": trainer.world_size,
            "valid_data": trainer.datamodule.valid_identity(),
            "paths": trainer.module.paths,
            "code": self.code,
        }
        self.write("summary.json", to_json(summary, indent=2))

    def how_to_resume(self) -> str:
        if not self.saved_step:
            return "There is no checkpoint to resume from."
        where = [text_override("run_dir", self.path), "resume=auto"]
        if self.resumed_from and not (self.path / "checkpoints" / "last.ckpt").exists():
            where = [text_override("resume", self.resumed_from)]
        kept = [argument for argument in self.command if not argument.startswith(("run_dir=", "resume=", "best="))]
        return f"To resume from step {self.saved_step}:\n  {shlex.join([*kept, *where])}"


def as_yaml(config: dict[str, Any]) -> str:
    return OmegaConf.to_yaml(escape(config))


def require_idle(folder: Path) -> None:
    with suppress(FileNotFoundError, PermissionError), (folder / ".lock").open() as file:
        _lock(file, fcntl.LOCK_SH)


def _lock(file: IO[str], kind: int) -> bool:
    """False without locks. A POSIX lock ends with its process, and the loader's workers do not inherit it."""
    try:
        fcntl.lockf(file, kind | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            folder = Path(file.name).parent
            raise Refusal(f"Another process is training in {folder}. Stop it, or choose another run_dir.") from None
        return False
    return True


def costs(trainer: Any, step: int) -> dict[str, float]:
    """The model's size, and the FLOPs of training it up to `step`."""
    everything, without_tables = count_parameters(trainer.module.decoder)
    flops = trainer.folder.flops_until(step)
    return {"parameters": everything, "parameters_without_tables": without_tables, "flops": flops}


def passes(trainer: Any, steps: int) -> float:
    """Over the training data in that many steps. Of a mixture, over the source that is read most often."""
    data = trainer.datamodule
    taken = data.mixture.rows_taken(steps * data.global_batch_size)
    return max(rows / source.first_epoch_rows for rows, source in zip(taken, data.sources, strict=True))


def _step_flops(trainer: Any) -> float:
    module, data = trainer.module, trainer.datamodule
    sampled = getattr(module.loss, "sampled_softmax", None)
    return sequence_flops(module.decoder.config, data.seq_len, sampled) * data.global_batch_size


def _saved_best(checkpoint: dict[str, Any]) -> Best:
    if "best" in checkpoint["capstan"]:
        return Best(**checkpoint["capstan"]["best"])
    for state in checkpoint.get("callbacks", {}).values():  # where earlier releases kept it
        if "best_step" in state and "best_loss" in state:
            return Best(state["best_step"], state["best_loss"])
    return Best()
