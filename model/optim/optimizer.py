"""AdamW, Muon or any torch optimizer behind one `step` that clips, and skips a bad gradient."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.optim import Optimizer

from model.backends.private import divide_each, multiply_each, skips_on_device
from model.backends.sharding import gather, is_sharded, local, own_rows
from model.backends.streams import IN_TURN
from model.decoder import Decoder
from model.optim.config import OptimConfig
from model.optim.muon import Muon
from model.optim.rows import RowGradient, RowRMSprop, state_for
from model.optim.targets import Group, build_optimizer, require_elementwise
from model.optim.targets import check_targets as check_targets
from model.optim.weights import lookup_tables, matrix_parts, muon_weights, value_tables


class DecoderOptimizer(Optimizer):
    """One optimizer on everything, or Muon on the blocks' matrices and that one on the rest.

    With `sparse_tables`, RowRMSprop takes the value embeddings. It reads `row_gradients`, where those are given.

    Lightning counts a step per optimizer, so the `parts` are wrapped as one. The state is saved by parameter name and
    without hyperparameters: those always come from the config. `ranks` is the process group that trains `decoder`.

    The state of sharded weights is sharded with them. `state_dict` then needs every rank, and gives it whole to rank 0.
    """

    streams = IN_TURN

    def __init__(self, decoder: Decoder, config: OptimConfig, ranks: ProcessGroup | None = None) -> None:
        self._decoder = decoder
        self._config = config
        self._ranks = ranks
        self._names: dict[Tensor, str] = {
            weight: name for name, weight in decoder.named_parameters() if weight.requires_grad
        }
        self.weights: list[Tensor] = list(self._names)
        self._for_muon = muon_weights(decoder) if config.name == "muon" else []
        self._by_row = value_tables(decoder) if config.sparse_tables else []
        self.row_gradients: dict[Tensor, RowGradient] = {}
        self._build_parts()

    def _build_parts(self) -> None:
        decoder, config = self._decoder, self._config
        self.parts: list[Optimizer] = []
        if self._for_muon:
            self.parts.append(_build_muon(decoder, self._for_muon, config, self._ranks))

        for_muon = set(self._for_muon)
        others = [weight for weight in self.weights if weight not in for_muon]
        # Any torch optimizer takes plain tensors, so it gets views of this rank's rows in place of sharded weights.
        self._stand_ins = {weight: nn.Parameter(local(weight)) for weight in others if is_sharded(weight)}
        self._stands_for: dict[Tensor, Tensor] = {stand_in: weight for weight, stand_in in self._stand_ins.items()}
        if self._stand_ins:
            require_elementwise(config)

        by_row = set(self._by_row)
        groups = _groups(decoder, [weight for weight in others if weight not in by_row], config)
        for group in groups:
            group["params"] = self._plain(group["params"])
        if groups:
            self.parts.append(build_optimizer(groups, config))
        if self._by_row:
            self.parts.append(_build_row_rmsprop(self._plain(self._by_row), config))

        super().__init__(self._groups_of_parts(), {})
        self._show_momentum()
        self._full_rates = [group["lr"] for group in self.param_groups]
        self._settings_as_built = [copy.deepcopy(_settings(group)) for group in self.param_groups]

    def _plain(self, weights: list[Tensor]) -> list[Tensor]:
        return [self._stand_ins.get(weight, weight) for weight in weights]

    def _groups_of_parts(self) -> list[Group]:
        return [group for part in self.parts for group in part.param_groups]

    def _show_momentum(self) -> None:
        """For LearningRateMonitor, which reads one key from all groups. Muon has no betas, so that is `momentum`."""
        for group in self.param_groups:
            if "betas" in group:
                group.setdefault("momentum", group["betas"][0])
            if "momentum" in group:
                self.defaults["momentum"] = group["momentum"]

    def set_rate(self, factor: float) -> None:
        """Set each group's learning rate to that share of its full one."""
        for group, rate in zip(self.param_groups, self._full_rates, strict=True):
            group["lr"] = rate * factor

    def gradients(self) -> dict[Tensor, Tensor]:
        """For taking norms: the gradient of each weight that has one. Of a sparse one it gives its rows' norms."""
        dense = {weight: weight.grad for weight in self.weights if weight.grad is not None}
        return dense | {table: gradient.norms for table, gradient in self.row_gradients.items()}

    @torch.no_grad()
    def step(  # type: ignore[override]
        self, closure: Callable[[], object] | None = None, divisor: Tensor | None = None, skip: Tensor | None = None
    ) -> None:
        """Update with `gradient / divisor`, or change nothing if `skip` is 1. Both are 0-d fp32.

        Muon and torch's fused optimizers read them on the device. For any other, the host waits to read `skip`.
        """
        if closure is not None:
            with torch.enable_grad():
                closure()
        for weight, stand_in in self._stand_ins.items():  # each time, since FSDP2 may move a shard
            stand_in.data = local(weight)
            stand_in.grad = local(weight.grad)

        self.streams.map(partial(self._step_part, divisor=divisor, skip=skip), self.parts)

    def _step_part(self, part: Optimizer, divisor: Tensor | None, skip: Tensor | None) -> None:
        if isinstance(part, RowRMSprop):
            part.row_gradients = self.row_gradients
        if isinstance(part, Muon):
            part.streams = self.streams
        if skips_on_device(part):
            part.grad_scale = divisor  # type: ignore[attr-defined]
            part.found_inf = skip  # type: ignore[attr-defined]
        elif skip is not None and skip.item():
            return
        elif divisor is not None:
            _divide_gradients(part, divisor)
        _apply_decoupled_decay(part, skip)
        part.step()

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        for weight in self._stand_ins:
            weight.grad = None
        self.row_gradients.clear()

    def state_dict(self) -> dict[str, Any]:
        """Some optimizers keep counters in their groups, so what they have changed there is saved too."""
        state = {}
        for part in self.parts:
            for tensor, values in part.state.items():
                weight = self._stands_for.get(tensor, tensor)
                state[self._names[weight]] = {key: _for_saving(key, value, weight) for key, value in values.items()}
        changes = list(map(_changed_settings, self.param_groups, self._settings_as_built))
        if any(changes):
            return {"state": state, "groups": changes}
        return {"state": state}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        saved = state_dict["state"]
        self._keep_stacks_where_they_began(saved)
        for part in self.parts:
            tensors = [tensor for group in part.param_groups for tensor in group["params"]]
            state = {}
            for index, tensor in enumerate(tensors):
                weight = self._stands_for.get(tensor, tensor)
                values = state_for(saved.get(self._names[weight], {}), by_row=isinstance(part, RowRMSprop))
                if values:
                    state[index] = {key: _for_loading(key, value, weight) for key, value in values.items()}
            part.load_state_dict({"state": state, "param_groups": part.state_dict()["param_groups"]})
        self.param_groups = self._groups_of_parts()  # loading made new ones
        for group, changes in zip(self.param_groups, state_dict.get("groups", ()), strict=False):
            group.update(changes)

    def _keep_stacks_where_they_began(self, saved: dict[str, dict[str, Any]]) -> None:
        """Earlier releases gave stacks of matrices to AdamW. A run that holds its state for one goes on with it."""

        def began_elsewhere(weight: Tensor) -> bool:
            values = saved.get(self._names[weight], {})
            return weight.ndim == 3 and bool(values) and "momentum_buffer" not in values

        staying = [weight for weight in self._for_muon if not began_elsewhere(weight)]
        if len(staying) < len(self._for_muon):
            self._for_muon = staying
            self._build_parts()


def _groups(decoder: Decoder, weights: list[Tensor], config: OptimConfig) -> list[Group]:
    """Those weights, sorted by their learning rate and decay."""
    tables = lookup_tables(decoder)
    in_blocks = set(decoder.blocks.parameters())
    matrices, embeddings, vectors, value_tables = [], [], [], []
    for weight in weights:
        if weight.ndim < 2:
            vectors.append(weight)
        elif weight not in tables:
            matrices.append(weight)
        elif weight in in_blocks:
            value_tables.append(weight)
        else:
            embeddings.append(weight)
    groups: list[Group] = [
        {"params": matrices, "weight_decay": config.weight_decay},
        {"params": embeddings, "lr": config.embedding_rate, "weight_decay": config.embedding_decay},
        {"params": vectors, "lr": config.vector_lr_factor * config.lr, "weight_decay": 0.0},
        {"params": value_tables, "lr": config.value_embedding_rate, "weight_decay": config.embedding_decay},
    ]
    return [group for group in groups if group["params"]]


def _build_muon(decoder: Decoder, weights: list[Tensor], config: OptimConfig, ranks: ProcessGroup | None) -> Muon:
    """With one group for each number of parts that a weight is split into."""
    parts = matrix_parts(decoder) if config.split_matrices else {}
    by_parts: dict[int, list[Tensor]] = {}
    for weight in weights:
        by_parts.setdefault(parts.get(weight, 1), []).append(weight)
    groups = [{"params": by_parts[count], "parts": count} for count in sorted(by_parts)]
    return Muon(groups, config.lr, config.weight_decay, config.momentum, config.normuon, config.cautious_decay, ranks)


def _build_row_rmsprop(tables: list[Tensor], config: OptimConfig) -> RowRMSprop:
    optimizer = RowRMSprop(tables, config.value_embedding_rate, config.betas[1], config.eps)
    optimizer.param_groups[0]["decoupled_decay"] = config.embedding_decay  # any but 0 costs a pass over all rows
    return optimizer


def _divide_gradients(optimizer: Optimizer, divisor: Tensor) -> None:
    for group in optimizer.param_groups:
        gradients = [weight.grad for weight in group["params"] if weight.grad is not None]
        if gradients:
            divide_each(gradients, divisor)


def _apply_decoupled_decay(optimizer: Optimizer, skip: Tensor | None) -> None:
    """AdamW's kind of decay, for an optimizer that applies none itself."""
    for group in optimizer.param_groups:
        decay = group.get("decoupled_decay")
        if decay:
            taken = 1.0 if skip is None else 1 - skip
            multiply_each(group["params"], 1 - taken * (group["lr"] * decay))


def _has_rows(key: str, value: object) -> bool:
    """Whether that piece of state is sharded when its weight is."""
    return isinstance(value, Tensor) and value.ndim > 0 and key not in Muon.whole_state


def _for_saving(key: str, value: Any, weight: Tensor) -> Any:
    if key == "row_mean_squares":  # it has the shape of a column
        return gather(value, weight.detach()[:, 0])
    return gather(value, weight) if _has_rows(key, value) else value


def _for_loading(key: str, value: Any, weight: Tensor) -> Any:
    """Copied, since the checkpoint's tensors are views of its memory-mapped file."""
    if _has_rows(key, value):
        value = own_rows(value, weight)
    return value.clone() if isinstance(value, Tensor) else value


def _settings(group: Group) -> Group:
    return {key: value for key, value in group.items() if key not in ("params", "lr")}


def _changed_settings(group: Group, as_built: Group) -> Group:
    """A tensor always counts as changed, since comparing it would make the host wait."""
    settings = _settings(group).items()
    return {key: value for key, value in settings if isinstance(value, Tensor) or value != as_built.get(key)}
