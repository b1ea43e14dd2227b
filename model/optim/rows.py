"""RMSprop with one second moment for each row of a lookup table. It has no momentum, so unread rows need no work."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from model.backends.hardware import triton_obstacle
from model.backends.private import SkipsOnDevice


class RowGradient(NamedTuple):
    """A table's gradient. It has an entry for each token, so that no shape depends on the data.

    A row's first entry holds the whole sum for that row. Its other entries have a norm of 0, and `sums` of no meaning.
    """

    rows: Tensor  # [tokens], sorted
    sums: Tensor  # [tokens, channels], in fp32
    norms: Tensor  # [tokens]


def rows_path(device: torch.device) -> str:
    """The name of the backend that `sum_by_row` and `add_to_rows` take on `device`."""
    return "torch" if triton_obstacle(device) else "triton"


def sum_by_row(rows: Tensor, gradients: Tensor, scale: float = 1.0) -> RowGradient:
    """Sum the `gradients` [tokens, channels] of the tokens that read one row, always in the same order, and scale."""
    rows, order = rows.sort(stable=True)
    if rows_path(rows.device) == "triton":
        from model.optim.rows_kernel import triton_sum_by_row  # Triton exists on Linux only

        return RowGradient(rows, *triton_sum_by_row(rows, order, gradients, scale))
    first_entries = torch.searchsorted(rows, rows)
    sums = torch.zeros_like(gradients, dtype=torch.float32)
    sums.index_put_((first_entries,), scale * gradients[order].float(), accumulate=True)
    return RowGradient(rows, sums, torch.linalg.vector_norm(sums, dim=1))


def add_to_rows(table: Tensor, gradient: RowGradient, factors: Tensor) -> None:
    """table[row] += factor * sum, for each entry whose factor is not 0. A row may have only one such entry."""
    if rows_path(table.device) == "triton":
        from model.optim.rows_kernel import triton_add_to_rows

        triton_add_to_rows(table, gradient.rows, gradient.sums, factors)
    else:
        table.index_add_(0, gradient.rows, _scaled(gradient.sums, factors))


def _scaled(values: Tensor, factors: Tensor) -> Tensor:
    """Each row times its factor. A factor of 0 gives 0 even for a NaN."""
    factors = factors[:, None]
    return (values * factors).masked_fill_(factors == 0, 0)


class RowRMSprop(SkipsOnDevice):
    """For each row, with its gradient g at step t:

        mean_square = beta * mean_square + (1 - beta) * mean(g^2)
        row -= lr * g / (sqrt(mean_square / (1 - beta^t)) + eps)

    A table's gradient is its entry in `row_gradients`, or else its `grad`. Both give the same update.
    """

    def __init__(self, tables: Iterable[Tensor], lr: float, beta: float, eps: float) -> None:
        super().__init__(tables, {"lr": lr, "beta": beta, "eps": eps})
        self.row_gradients: dict[Tensor, RowGradient] = {}

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for table in group["params"]:
                gradient = self.row_gradients.get(table)
                if gradient is not None:
                    norms = table.new_zeros(len(table)).index_add_(0, gradient.rows, gradient.norms)
                    factors = self._factors(table, norms, group)[gradient.rows]
                    add_to_rows(table, gradient, factors.masked_fill_(gradient.norms == 0, 0))
                elif table.grad is not None:
                    norms = torch.linalg.vector_norm(table.grad, dim=1)
                    table.add_(_scaled(table.grad, self._factors(table, norms, group)))
        return loss

    def _factors(self, table: Tensor, norms: Tensor, group: dict[str, float]) -> Tensor:
        """Move the state, given the norm of each row's gradient. A row's update is its gradient times its factor."""
        state = self.state[table]
        if not state:
            state["step"] = table.new_zeros(())
            state["row_mean_squares"] = table.new_zeros(len(table))
        divisor = 1.0 if self.grad_scale is None else self.grad_scale
        taken = table.new_ones((), dtype=torch.bool) if self.found_inf is None else self.found_inf == 0

        mean_squares = state["row_mean_squares"]
        squares = (norms / divisor).square_().div_(table.shape[1])
        mean_squares.lerp_(torch.where(taken, squares, mean_squares), 1 - group["beta"])
        state["step"] = state["step"] + taken

        correction = 1 - group["beta"] ** state["step"]
        rms = (mean_squares / correction).sqrt_().add_(group["eps"])
        return torch.where(taken, -group["lr"] / rms.mul_(divisor), 0)


def state_for(state: dict[str, Tensor], by_row: bool) -> dict[str, Tensor]:
    """A table's saved state, for RowRMSprop or else for another optimizer. What does not carry over starts afresh."""
    if ("row_mean_squares" in state) == by_row:
        return state
    if by_row and {"step", "exp_avg_sq"} <= state.keys():  # Adam's
        return {"step": state["step"], "row_mean_squares": state["exp_avg_sq"].mean(1)}
    return {}
