"""Gradients of the value embeddings by token, for `optim.sparse_tables`.

A block reads its table as a constant, and adds a `probe` of zeros to the rows that it has read. The probe's gradient is
that of each token's row, so none of the table's size is made. This works the same inside a compiled block.
"""

from collections import defaultdict
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn

from model.backends.streams import IN_TURN, Streams
from model.decoder import Decoder
from model.layer import Context
from model.optim.rows import RowGradient, rows_path, sum_by_row
from model.optim.weights import sparse_tables, value_tables
from model.settings import SettingError


class TableGradients:
    """Collects them over a step of `step_tokens` tokens on all ranks. Without `enabled` it does nothing."""

    def __init__(self, decoder: Decoder, enabled: bool, step_tokens: int, sharded: bool) -> None:
        self.decoder = decoder
        self.sharded = sharded
        self.candidates = value_tables(decoder) if enabled else []
        self.tables = sparse_tables(decoder, step_tokens, sharded) if enabled else []
        tables = set(self.tables)
        self._by_block = {block: table for block in decoder.blocks for table in block.parameters() if table in tables}
        self._lookups: list[tuple[Tensor, Tensor, Tensor]] = []  # of the last micro-batch: (table, rows, probe)
        self._kept: dict[Tensor, list[tuple[Tensor, Tensor]]] = defaultdict(list)  # of the step: (rows, gradients)

    def describe(self, device: torch.device) -> str:
        """For the run's opening lines."""
        line = f"RMSprop by row, with sparse gradients for {len(self.tables)} of {len(self.candidates)}"
        if self.tables:
            line += f" ({rows_path(device)})"
        if self.sharded:
            return f"{line}, since FSDP2 reduces whole gradients"
        if len(self.tables) < len(self.candidates):
            return f"{line}, since a dense gradient is smaller for a table of few rows"
        return line

    def watch(self, micro_step: Callable[..., Tensor], *arguments: Tensor | float) -> Tensor:
        """Run a forward and backward pass with probes. A CUDA graph of this fills the same probes at each replay."""
        self._lookups = []
        self.decoder.before_block = self._add_probe
        try:
            return micro_step(*arguments)
        finally:
            self.decoder.before_block = None

    def _add_probe(self, block: nn.Module, context: Context) -> Context:
        table, rows = self._by_block.get(block), context.table_rows
        if table is None or rows is None or not torch.is_grad_enabled():
            return context
        zeros = table.new_zeros((), dtype=self.decoder.dtype).expand(*rows.shape, table.shape[1])
        probe = zeros.detach().requires_grad_()
        self._lookups.append((table, rows, probe))
        return context._replace(table_probe=probe)

    def keep(self, is_last: bool) -> None:
        """Call after each micro-batch. All but a step's last are copied, since a graph's replay overwrites them."""
        for table, rows, probe in self._lookups:
            if probe.grad is not None:
                gradients = probe.grad.flatten(0, -2)
                rows = rows.flatten().to(torch.int32, copy=True)
                self._kept[table].append((rows, gradients if is_last else gradients.clone()))

    def take(self, ranks: int, streams: Streams = IN_TURN) -> dict[Tensor, RowGradient]:
        """The step's gradient of each table, averaged over the ranks. Each rank must have read as many tokens."""
        if any(table.grad is not None for table in self.tables):
            raise SettingError(
                "A value embedding's table got a gradient from outside its block's lookup.\n"
                "Set optim.sparse_tables=false."
            )

        def sum_of(table: Tensor) -> RowGradient:
            rows, gradients = zip(*self._kept.pop(table), strict=True)
            return sum_by_row(_join(rows, ranks), _join(gradients, ranks), 1 / ranks)

        tables = list(self._kept)
        return dict(zip(tables, streams.map(sum_of, tables), strict=True))


def _join(pieces: tuple[Tensor, ...], ranks: int) -> Tensor:
    """The pieces of all ranks, one after another."""
    own = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
    if ranks == 1:
        return own
    joined = own.new_empty(ranks * len(own), *own.shape[1:])
    dist.all_gather(list(joined.chunk(ranks)), own.contiguous())
    return joined
