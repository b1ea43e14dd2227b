"""Decide how a run begins (fresh, resumed or from another run's weights) and in which folder."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from capstan.config.resume import TOKENIZER
from capstan.inference.base import begin_from, with_base
from capstan.inference.published import is_published
from capstan.refusal import Refusal, require_integer, say
from capstan.run.average import restore_latest_weights
from capstan.run.code import check_code, foreign_targets
from capstan.run.folder import FILES, RunFolder, as_yaml, require_idle
from capstan.run.length import TimeBudget
from capstan.run.storage.checkpoint_io import goes_on_after, list_checkpoints, read_newest_checkpoint
from capstan.text import flatten, text_override
from data import TextDataModule, Tokenizer
from losses import LinearCrossEntropy
from model import DecoderConfig
from model.lora import only_adapters
from model.module import LanguageModel
from model.optim import OptimConfig
from model.settings import require

_NEW_RUN = "or start a new run from its weights with init_from= in place of resume="
_OWN_SETTINGS = "Give resume=RUN without these keys or experiment=, which keeps the run's own settings"
_NAMED_WEIGHTS = 5
# The data's identity, in the words of the config.
_AS_TYPED = {"data.seed": "seed", "data.tokens": "the tokens' digest (data.path, data.tokenizer, data.text_field)"}


@dataclass
class Start:
    run: RunFolder
    init_from: dict[str, Any] | None = None  # the checkpoint that a new run takes its weights from

    @property
    def record(self) -> dict[str, Any]:
        """The `capstan` entry of the checkpoint that the run begins from, if any."""
        return (self.run.resumed or self.init_from or {}).get("capstan", {})

    def tokenizer(self) -> Tokenizer | None:
        """The checkpoint's, if the config names the same one: its file may be gone, and a BPE would differ."""
        theirs, ours = flatten(self.record.get("config", {})), flatten(self.run.config)
        same = all(theirs.get(key) == ours[key] for key in TOKENIZER) and ours["data.tokenizer"] != "bytes"
        return Tokenizer.from_state(self.record["tokenizer"]) if same else None

    @contextmanager
    def claim_folder(self, owner: bool) -> Iterator[None]:
        """Hold the folder. Another process may have trained there since `find_start` looked."""
        with self.run.claimed(owner):
            if owner and not self.run.in_place:
                _require_no_run(self.run.path, logs_count=not _starts_again(self.run.path, self.run.config))
            elif owner and self.run.resumed and goes_on_after(self.run.path, self.run.resumed["global_step"]):
                raise Refusal(f"Another process has just trained in {self.run.path}. Run this command again.")
            yield

    def check_length(self, steps: int) -> None:
        """Refuse a length that a resumed run is past, and say what a new one changes."""
        budget = TimeBudget.from_config(self.run.config, steps)
        if self.run.resumed:
            _check_length(self.run, self.run.resumed, budget.begin(self.run.resumed) if budget else steps)

    def check_data(self, data: TextDataModule) -> None:
        """Refuse data that the checkpoint does not fit. The data must be prepared."""
        if self.run.resumed:
            record = self.run.resumed["capstan"]
            if changes := _differences(record["data"], data.identity(), "data"):
                advice = _data_advice(record["config"], self.run.config)
                raise Refusal(
                    f"Cannot resume: the data or its order differs from the checkpoint's.\n{_lines(changes)}\n"
                    f"{advice}, {_NEW_RUN}."
                )
            if record["valid_data"] != data.valid_identity():
                self.run.notes.append("The validation set has changed, so earlier validation losses do not compare.")
        masked = self.run.config["model"]["attention"]["document_mask"]
        if not masked and any(rows.documents.store.conversations for rows in data.sources):
            self.run.notes.append("Warning: conversations see each other. Set model.attention.document_mask=true.")
        state = self.init_from and self.init_from["capstan"]["tokenizer"]
        if self.init_from and state and Tokenizer.from_state(state).fingerprint != data.tokenizer.fingerprint:
            theirs = self.init_from["capstan"]["config"]["data"]["tokenizer"]
            raise Refusal(
                f"init_from was trained with another tokenizer (data.tokenizer={theirs}), so its token ids mean other "
                "text.\nLeave data.tokenizer out, and the run takes the checkpoint's."
            )

    def initialize(self, module: LanguageModel) -> None:
        """Give a new run the weights of `init_from`, and on request its optimizer state."""
        misfits = _misfits(self.run.resumed["state_dict"], module) if self.run.resumed else []
        if misfits:
            raise Refusal(
                f"Cannot resume: the model's code now has other weights than the checkpoint.\n{_lines(misfits)}\n"
                "Go back to that code."
            )
        if self.init_from is None:
            return
        checkpoint, self.init_from = self.init_from, None
        changes = _model_changes(checkpoint, self.run.config)
        weights = only_adapters(module.state_dict()) | checkpoint["state_dict"]  # new adapters, unless it has its own
        misfits = _misfits(weights, module)
        if misfits:
            advice = "Set these keys as they were." if changes else "Go back to the code that trained them."
            raise Refusal(f"The weights of init_from do not fit this model.\n{_lines(changes + misfits)}\n{advice}")
        module.load_state_dict(weights)
        taken = "weights"
        if self.run.config["init_optimizer"]:
            module.initial_optimizer_state = checkpoint["optimizer_states"][0]
            taken = "weights and optimizer state"
            changes += _setting_changes(checkpoint["capstan"]["config"], self.run.config, "optim", OptimConfig)
        self.run.notes.append(
            f"Starting from the {taken} of {self.run.config['init_from']}, step {checkpoint['global_step']}."
        )
        self.run.notes += [f"Changed since: {change}" for change in changes]


def find_start(config: dict[str, Any], steps: int | None, timestamped: bool) -> Start:
    """Read `resume`, `init_from` and `run_dir`. Nothing is written yet.

    A `timestamped` folder has a name that two runs could arrive at by chance; the second then gets a suffix.
    If the steps are not known yet, `check_length` must follow.
    """
    require_integer("seed", config["seed"], least=0)
    for key in ("run_dir", "resume", "init_from"):
        if isinstance(config[key], list | dict):
            raise Refusal(f"""{key} must be one name. Put it in quotes: '{key}="..."'""")
    resume, init_from = config["resume"], config["init_from"]
    folder = None if config["run_dir"] is None else Path(str(config["run_dir"])).expanduser()
    if folder is not None and folder.exists() and not folder.is_dir():
        raise Refusal(f"run_dir={folder} is a file. Name a folder.")
    if folder is not None:
        _require_data_elsewhere(folder, config["data"])
    restart = resume == "auto"
    if restart:
        if folder is None:
            raise Refusal("resume=auto continues the run in run_dir, which is not set. Add run_dir=FOLDER.")
        resume = folder if list_checkpoints(folder) else None
    elif resume is not None and init_from is not None:
        raise Refusal("resume continues a run and init_from begins a new one. Give one of them, or use resume=auto.")
    if config["init_optimizer"] and init_from is None and resume is None:
        raise Refusal("init_optimizer=true takes the optimizer state from init_from. Add init_from=CHECKPOINT.")

    if resume is not None:
        start = Start(_resume(Path(str(resume)).expanduser(), folder, config, timestamped))
        if steps is not None:
            start.check_length(steps)
        return start
    if folder is not None and not restart and not timestamped:
        _require_no_run(folder)
    start = Start(RunFolder(folder, config, unique=timestamped))
    if config["init_optimizer"] and is_published(init_from):
        raise Refusal(f"{init_from} is a published model, which has no optimizer state. Set init_optimizer=false.")
    start.init_from, start.run.base = begin_from(config)
    if start.init_from is not None:
        start.run.notes += _code_changes(start.init_from, config)
        if config["init_optimizer"]:
            _require_same_optimizer(start.init_from, config, "or leave its state behind with init_optimizer=false")
    return start


def _resume(source: Path, folder: Path | None, config: dict[str, Any], timestamped: bool) -> RunFolder:
    path, checkpoint = read_newest_checkpoint(source, warn=lambda text: say(f"Warning: {text}"))
    step = checkpoint["global_step"]
    restore_latest_weights(checkpoint)
    if changes := _model_changes(checkpoint, config):
        raise Refusal(f"Cannot resume: the model differs from the checkpoint's.\n{_lines(changes)}\n{_OWN_SETTINGS}.")
    _require_same_optimizer(checkpoint, config, _NEW_RUN)
    checkpoint = with_base(checkpoint, config["init_from"], "with run_dir=RUN resume=auto init_from=COPY")

    # Going on from an older checkpoint is a branch. It gets its own folder, so that the later steps survive.
    ours = path.parent.name == "checkpoints" and not path.parent.parent.name.startswith("version_")  # ModelCheckpoint's
    home = path.parent.parent if ours else None
    branch = bool(home and goes_on_after(home, step))
    if home and branch and (source.is_dir() or source.name == "last.ckpt"):
        require_idle(home)  # a live run has saved since its newest checkpoint was read
    if folder is None and not branch:
        folder = home
    in_place = bool(folder and home and folder.resolve() == home.resolve())
    if in_place and branch:
        raise Refusal(
            f"{folder} holds checkpoints after step {step}, which going on from {path.name} would overwrite.\n"
            "Give another run_dir, or none."
        )
    if folder is not None and not in_place and not timestamped:
        _require_no_run(folder, logs_count=not _starts_again(folder, config))

    run = RunFolder(folder, config, unique=timestamped and not in_place)
    run.resumed = checkpoint
    run.resumed_from = path
    run.earlier_folder = home
    run.branch = branch
    run.base = checkpoint["capstan"].get("base") or {}
    run.notes += _code_changes(checkpoint, config)
    if branch:
        run.notes.append(f"{home} went on past step {step}, so this is a branch of it.")
    if in_place and _was_edited(run.path / "config.yaml", checkpoint["capstan"]["config"]):
        run.edited = ["config.yaml"]
        run.notes.append("A resume takes its settings from the checkpoint and the command line, not from config.yaml.")
    return run


def _misfits(weights: Mapping[str, Tensor], module: LanguageModel) -> list[str]:
    """The first few weights that only one of the two has, or that differ in shape."""
    saved = {name: list(weight.shape) for name, weight in weights.items()}
    built = {name: list(weight.shape) for name, weight in module.state_dict().items()}
    lines = [f"{name} is not in the checkpoint" for name in built if name not in saved]
    for name, shape in saved.items():
        if name not in built:
            lines.append(f"{name} is only in the checkpoint")
        elif shape != built[name]:
            lines.append(f"{name} was {shape}, and is now {built[name]}")
    if len(lines) > _NAMED_WEIGHTS:
        return [*lines[:_NAMED_WEIGHTS], f"and {len(lines) - _NAMED_WEIGHTS} more"]
    return lines


def _data_advice(saved: Mapping[str, Any], config: Mapping[str, Any]) -> str:
    """If the settings are the run's own, it is the files that have changed."""
    changed = _differences(saved["data"], config["data"], "data")
    changed = [line for line in changed if not line.startswith(("data.batch_size ", "data.num_workers "))]
    if changed or saved["seed"] != config["seed"]:
        return _OWN_SETTINGS
    path = config["data"]["path"] or "the built-in corpus"
    return f"The text in {path} has changed since the run began.\nRestore it, name a copy of the old text as data.path"


def _was_edited(file: Path, config: dict[str, Any]) -> bool:
    """Each start writes its own `resume` and `run_dir` there, also one that saves nothing."""

    def lines(text: bytes) -> list[bytes]:
        return [line for line in text.splitlines() if not line.startswith((b"resume:", b"run_dir:"))]

    return file.is_file() and lines(file.read_bytes()) != lines(as_yaml(config).encode())


def _check_length(run: RunFolder, checkpoint: Mapping[str, Any], steps: int) -> None:
    step, record, config, path = checkpoint["global_step"], checkpoint["capstan"], run.config, run.resumed_from
    if steps < step:
        raise Refusal(
            f"Cannot resume: the checkpoint is at step {step}, past this run's {steps} steps.\n"
            f"Raise total_tokens, or set trainer.max_steps={max(record['steps'], step)} or more."
        )
    if step == steps:
        keys = "total_tokens, epochs or trainer.max_steps"
        if config.get("minutes"):
            keys = "minutes and total_tokens together" if config.get("minutes_at_most") else "minutes"
        run.notes.append(f"This run has done its {steps} steps. Raise {keys}.")
    else:
        run.notes.append(f"Resuming at step {step} from {path}.")
    if steps != record["steps"] and step < steps:
        before, now = OptimConfig.from_dict(record["config"]["optim"]), OptimConfig.from_dict(config["optim"])
        # A schedule that only the checkpoint names is not imported.
        was = before.lr * before.factor(step - 1, record["steps"]) if before.schedule == now.schedule else None
        run.notes.append(
            f"The run now has {steps} steps instead of {record['steps']}, and its schedule is laid out anew over them: "
            f"the rate goes {'' if was is None else f'from {was:.3g} at step {step} '}to "
            f"{now.lr * now.factor(step, steps):.3g} at the next ({now.describe(steps)})."
        )
    for group, kind in (("optim", OptimConfig), ("loss", LinearCrossEntropy)):
        run.notes += [f"Changed: {change}" for change in _setting_changes(record["config"], config, group, kind)]


def _setting_changes(saved: Mapping[str, Any], config: Mapping[str, Any], group: str, kind: type) -> list[str]:
    """A key that came after the checkpoint had its default, which `kind` gives."""
    began = {key: each.default for key, each in inspect.signature(kind).parameters.items() if key in config[group]}
    return _differences(began | saved[group], config[group], group)


def _starts_again(folder: Path, config: Mapping[str, Any]) -> bool:
    """Whether logs in `folder` would be from this very start, cut short before its first checkpoint."""
    resume, written = config["resume"], folder / "config.yaml"
    line = as_yaml({"resume": resume}).encode()  # as the run wrote it. The file may be anything.
    return resume == "auto" or bool(resume and written.is_file() and b"\n" + line in written.read_bytes())


def _require_data_elsewhere(folder: Path, setting: Any) -> None:
    if isinstance(setting, Mapping | list):
        for each in setting.values() if isinstance(setting, Mapping) else setting:
            _require_data_elsewhere(folder, each)
    elif Path(str(setting)).name in FILES and Path(setting).expanduser().parent.resolve() == folder.resolve():
        raise Refusal(f"A run in {folder} writes its own {Path(setting).name} there. Choose another run_dir.")


def _require_no_run(folder: Path, logs_count: bool = True) -> None:
    if list_checkpoints(folder):
        raise Refusal(
            f"{folder} already holds a run.\nContinue it with {text_override('resume', folder)} (or resume=auto), "
            "or choose another run_dir."
        )
    metrics = folder / "metrics.jsonl"
    if logs_count and metrics.is_file() and metrics.stat().st_size:
        raise Refusal(
            f"{folder} already holds a run, which has no checkpoint.\n"
            "Add resume=auto to start there again and set its logs aside, or choose another run_dir."
        )


def _require_same_optimizer(checkpoint: Mapping[str, Any], config: Mapping[str, Any], other_way: str) -> None:
    if not checkpoint.get("optimizer_states"):
        raise Refusal(
            "The checkpoint holds weights, but no optimizer state.\n"
            "Begin a new run from them with init_from=CHECKPOINT, without resume= and with init_optimizer=false."
        )
    theirs, ours = (OptimConfig.from_dict(each["optim"]) for each in (checkpoint["capstan"]["config"], config))
    if theirs.label != ours.label:
        fix = f"optim.name={theirs.name}" if theirs.name != ours.name else "optim.optimizer as it was"
        raise Refusal(f"The checkpoint holds the state of {theirs.label}, not {ours.label}.\nSet {fix}, {other_way}.")


def _model_changes(checkpoint: Mapping[str, Any], config: Mapping[str, Any]) -> list[str]:
    """Both sides go through today's DecoderConfig, so a key added since the checkpoint takes its default."""
    theirs = DecoderConfig.from_dict(checkpoint["capstan"]["model"])
    ours = DecoderConfig.from_dict({**config["model"], "vocab_size": theirs.vocab_size})
    return _differences(theirs.architecture(), ours.architecture(), "model")


def _code_changes(checkpoint: Mapping[str, Any], config: Mapping[str, Any]) -> list[str]:
    """Refuse code that computes another model. One that names a class which this run does not cannot be built."""
    record, allow = checkpoint["capstan"], config.get("allow_code_change", False)
    require("allow_code_change", allow, bool)
    theirs, ours = (DecoderConfig.from_dict({**each["model"], "vocab_size": 1}) for each in (record, config))
    warning = foreign_targets(theirs).items() <= foreign_targets(ours).items() and check_code(record, allow)
    return [warning] if warning else []


def _differences(theirs: Mapping[str, Any], ours: Mapping[str, Any], group: str) -> list[str]:
    """The checkpoint's keys whose values have changed. Keys that a later release added do not count."""
    before, now = flatten(theirs, f"{group}."), flatten(ours, f"{group}.")
    # The arguments of a `_target_` do count, and so does one where there was none.
    classes = tuple(key.removesuffix("_target_") for key in now if key.endswith("._target_"))
    added = [key for key in now if key not in before and key.startswith(classes)]
    return [
        f"{_AS_TYPED.get(key, key)} was {_show(before.get(key))}, and is now {_show(now.get(key))}"
        for key in [*before, *added]
        if _as_lists(before.get(key)) != _as_lists(now.get(key))
    ]


def _as_lists(value: Any) -> Any:
    """A default may be a tuple where the config has a list."""
    if isinstance(value, Mapping):
        return {key: _as_lists(item) for key, item in value.items()}
    return [_as_lists(item) for item in value] if isinstance(value, list | tuple) else value


def _show(value: Any) -> str:
    text = "null" if value is None else str(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def _lines(changes: list[str]) -> str:
    return "\n".join(f"  {change}" for change in changes)
