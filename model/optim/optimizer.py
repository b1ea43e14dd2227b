"""AdamW, Muon or any torch optimizer behind one `step` that clips, and skips a bad gradient."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from model.backends.sharding import gather, is_sharded, local, own_rows
from model.decoder import Decoder
from model.linear import Linear
from model.optim.config import OptimConfig
from model.optim.muon import Muon
from model.settings import SettingError, bind, build

Group = dict[str, Any]


def build_optimizer(groups: list[Group], config: OptimConfig) -> Optimizer:
    """The optimizer of every weight that Muon does not take."""
    betas = (float(config.betas[0]), float(config.betas[1]))
    if config.optimizer is None:
        return torch.optim.AdamW(groups, config.lr, betas, config.eps, fused=True)

    target = bind("optim.optimizer", config.optimizer)
    if not (isinstance(target.func, type) and issubclass(target.func, Optimizer)):
        raise SettingError(f"optim.optimizer._target_={config.label} must be a subclass of torch.optim.Optimizer.")
    if "lr" in target.keywords:
        raise SettingError("optim.optimizer.lr would be ignored. Set optim.lr instead.")
    for group in groups:
        if "weight_decay" in target.keywords:
            group["weight_decay"] = target.keywords["weight_decay"] * (group["params"][0].ndim > 1)
        else:  # most optimizers add it to the gradient, where AdamW's 0.1 would ruin a run, so `step` applies it
            group |= {"weight_decay": 0.0, "decoupled_decay": group["weight_decay"]}
    like_adam = {"betas": betas, "eps": config.eps} if target.func.__name__ != "Adafactor" else {}  # its eps is a pair
    return build("optim.optimizer", target, groups, lr=config.lr, **like_adam)


def check_targets(config: OptimConfig, steps: int) -> None:
    """Try the optimizer and the schedule that the config names, before a download or a compile."""
    weights = [nn.Parameter(torch.ones(shape)) for shape in ((2, 2), (2,))]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    trials: dict[str, Callable[[], Any]] = {
        "optimizer": lambda: build_optimizer([{"params": weights, "weight_decay": 0.0}], config).step(),
        "schedule": lambda: float(config.factor(0, steps)),
    }
    for key, trial in trials.items():
        try:
            trial()
        except (ArithmeticError, TypeError, RuntimeError) as error:
            raise SettingError(f"optim.{key} fails at step 0, the first: {error}") from error


def require_elementwise(config: OptimConfig) -> None:
    """Under FSDP2 the optimizer sees a rank's rows as if they were the weight, which must make no difference."""
    start, *gradients = torch.randn(9, 5, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    moves, shapes = [], set()
    for sizes in ([5], [2, 3]):
        pieces: list[Tensor] = [nn.Parameter(piece.clone()) for piece in start.split(sizes)]
        for piece, *own in zip(pieces, *(gradient.split(sizes) for gradient in gradients), strict=True):
            optimizer = build_optimizer([{"params": [piece], "weight_decay": 0.0}], config)
            for gradient in own:
                piece.grad = gradient.clone()
                optimizer.step()
            kept = optimizer.state[piece].values()
            shapes |= {v.shape == piece.shape for v in kept if isinstance(v, Tensor) and v.ndim}
        moves.append(torch.cat(pieces).detach() - start)
    if not (all(shapes) and (moves[0] - moves[1]).norm() <= 1e-6 * moves[0].norm()):
        raise SettingError(
            f"{config.label} needs whole weights, and under trainer.strategy=fsdp2 a rank has only some rows.\n"
            "Name an optimizer that works element by element, or set trainer.strategy=ddp."
        )


class DecoderOptimizer(Optimizer):
    """One optimizer on everything, or Muon on the blocks' matrices and that one on the rest.

    Lightning counts a step per optimizer, so the parts are wrapped as one. The state is saved by parameter name and
    without hyperparameters: those always come from the config. `ranks` is the process group that trains `decoder`.

    The state of sharded weights is sharded with them. `state_dict` then needs every rank, and gives it whole to rank 0.
    """

    def __init__(self, decoder: Decoder, config: OptimConfig, ranks: Any = None) -> None:
        self._names: dict[Tensor, str] = {p: name for name, p in decoder.named_parameters() if p.requires_grad}
        lookups = {decoder.head_weight, *(m.weight for m in decoder.modules() if isinstance(m, nn.Embedding))}
        in_blocks = set(decoder.blocks.parameters())
        vectors = [p for p in self._names if p.ndim < 2]
        matrices = [p for p in self._names if p.ndim == 2 and p in in_blocks and p not in lookups]
        tables = [p for p in self._names if p in lookups]
        others = [p for p in self._names if p not in {*vectors, *matrices, *tables}]
        table_lr = config.lr if config.embedding_lr is None else config.embedding_lr
        value_lr = config.value_embedding_lr or table_lr
        table_decay = config.weight_decay if config.embedding_weight_decay is None else config.embedding_weight_decay

        self.parts: list[Optimizer] = []
        if config.name == "muon":
            self.parts.append(_muon(decoder, matrices, config, ranks))
        else:
            others = matrices + others
        groups: list[Group] = [
            {"params": others, "weight_decay": config.weight_decay},
            {"params": [p for p in tables if p not in in_blocks], "lr": table_lr, "weight_decay": table_decay},
            {"params": vectors, "weight_decay": 0.0},
            {"params": [p for p in tables if p in in_blocks], "lr": value_lr, "weight_decay": table_decay},
        ]
        # Any torch optimizer takes plain tensors, so it gets views of this rank's rows in place of sharded weights.
        self._stand_ins = {p: nn.Parameter(local(p)) for group in groups for p in group["params"] if is_sharded(p)}
        self._stands_for: dict[Tensor, Tensor] = {stand_in: p for p, stand_in in self._stand_ins.items()}
        if self._stand_ins:
            require_elementwise(config)
        for group in groups:
            group["params"] = [self._stand_ins.get(p, p) for p in group["params"]]
        self.parts.append(build_optimizer([group for group in groups if group["params"]], config))
        super().__init__([group for part in self.parts for group in part.param_groups], {})
        self._full_rates = [group["lr"] for group in self.param_groups]
        self._as_built = [copy.deepcopy(_settings(group)) for group in self.param_groups]
        self.weights: list[Tensor] = list(self._names)

    def set_rate(self, factor: float) -> None:
        for group, rate in zip(self.param_groups, self._full_rates, strict=True):
            group["lr"] = rate * factor

    @torch.no_grad()
    def step(  # type: ignore[override]
        self, closure: Callable[[], Any] | None = None, divisor: Tensor | None = None, skip: Tensor | None = None
    ) -> None:
        """Update with `gradient / divisor`, or change nothing if `skip` is 1. Both are 0-d fp32.

        Muon and torch's fused optimizers read them on the device. For any other, the host waits to read `skip`.
        """
        if closure is not None:
            with torch.enable_grad():
                closure()
        for weight, stand_in in self._stand_ins.items():  # each time, since FSDP2 may move a shard
            stand_in.data, stand_in.grad = local(weight), local(weight.grad)
        for part in self.parts:
            on_device = getattr(part, "_step_supports_amp_scaling", False)
            if on_device:
                part.grad_scale, part.found_inf = divisor, skip  # type: ignore[attr-defined]
            elif skip is not None and skip.item():
                continue
            for group in part.param_groups:
                if divisor is not None and not on_device and (grads := _gradients(group)):
                    torch._foreach_div_(grads, divisor)
                if decay := group.get("decoupled_decay"):
                    taken = 1.0 if skip is None else 1 - skip
                    torch._foreach_mul_(group["params"], 1 - taken * (group["lr"] * decay))
            part.step()

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        for weight in self._stand_ins:
            weight.grad = None

    def state_dict(self) -> dict[str, Any]:
        """Some optimizers keep counters in their groups, so what they have changed there is saved too."""
        state = {}
        for part in self.parts:
            for p, values in part.state.items():
                weight = self._stands_for.get(p, p)
                state[self._names[weight]] = {key: _for_saving(key, value, weight) for key, value in values.items()}
        changed = [
            {
                key: value
                for key, value in _settings(group).items()
                if isinstance(value, Tensor) or value != built.get(key)
            }
            for group, built in zip(self.param_groups, self._as_built, strict=True)
        ]
        return {"state": state} | ({"groups": changed} if any(changed) else {})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for part in self.parts:
            weights = [self._stands_for.get(p, p) for group in part.param_groups for p in group["params"]]
            state = {
                index: {key: _for_loading(key, value, weight) for key, value in saved.items()}
                for index, weight in enumerate(weights)
                if (saved := state_dict["state"].get(self._names[weight])) is not None
            }
            part.load_state_dict({"state": state, "param_groups": part.state_dict()["param_groups"]})
        self.param_groups = [group for part in self.parts for group in part.param_groups]
        for group, changed in zip(self.param_groups, state_dict.get("groups", ()), strict=False):
            group.update(changed)


def _muon(decoder: Decoder, matrices: list[Tensor], config: OptimConfig, ranks: Any) -> Muon:
    parts = {m.weight: m.parts for m in decoder.modules() if isinstance(m, Linear) and config.split_matrices}
    groups = [
        {"params": [p for p in matrices if parts.get(p, 1) == count], "parts": count}
        for count in sorted({parts.get(p, 1) for p in matrices})
    ]
    return Muon(groups, config.lr, config.weight_decay, config.momentum, config.normuon, config.cautious_decay, ranks)


def _has_rows(key: str, value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0 and key not in Muon.whole_state


def _for_saving(key: str, value: Any, weight: Any) -> Any:
    return gather(value, weight) if _has_rows(key, value) else value


def _for_loading(key: str, value: Any, weight: Tensor) -> Any:
    """Copied, since the checkpoint's tensors are views of its memory-mapped file."""
    value = own_rows(value, weight) if _has_rows(key, value) else value
    return value.clone() if isinstance(value, Tensor) else value


def _settings(group: Group) -> Group:
    return {key: value for key, value in group.items() if key not in ("params", "lr")}


def _gradients(group: Group) -> list[Tensor]:
    return [weight.grad for weight in group["params"] if weight.grad is not None]
