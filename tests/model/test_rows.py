"""RMSprop by row against its dense definition, and the kernels that sum and add rows."""

import copy
import math

import pytest
import torch

from model import Decoder
from model.optim import DecoderOptimizer, OptimConfig, rows
from model.optim.guard import GradientGuard
from model.optim.rows import RowRMSprop, sum_by_row
from model.optim.weights import value_tables
from tests.accuracy import relative_error
from tests.model.cases import CPU, config

BACKENDS = pytest.mark.parametrize("backend", ["torch", pytest.param("triton", marks=pytest.mark.kernel)])


def draw(tokens, table_rows, width, device, dtype=torch.float32):
    """A few rows take most of the tokens, as in text."""
    read = (table_rows * torch.rand(tokens, device=device) ** 6).int()
    return read, torch.randn(tokens, width, device=device).to(dtype)


def dense(read, gradients, table_rows):
    total = gradients.new_zeros(table_rows, gradients.shape[1], dtype=torch.float64)
    return total.index_add_(0, read, gradients.double())


@BACKENDS
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_sparse_steps_equal_the_dense_definition_with_clipping_and_skips(backend, dtype, device, monkeypatch):
    monkeypatch.setattr(rows, "rows_path", lambda device: backend)
    torch.manual_seed(0)
    start = torch.randn(40, 24, device=device)
    sparse_table, dense_table = (torch.nn.Parameter(start.clone()) for _ in range(2))
    optimizers = [RowRMSprop([table], lr=0.1, beta=0.9, eps=1e-8) for table in (sparse_table, dense_table)]
    guard = GradientGuard(1.0, None, False, device)
    exact, mean_squares, steps = start.double(), 0.0, 0

    for size in (math.nan, 1e-3, 30.0, math.inf, 1e-2):
        read, gradients = draw(90, 40, 24, device, dtype)
        gradients *= size
        gradient = 0.5 * dense(read, gradients, 40)
        optimizers[0].row_gradients = {sparse_table: sum_by_row(read, gradients, scale=0.5)}
        dense_table.grad = gradient.float()
        norm, divisor, skip = guard([optimizers[0].row_gradients[sparse_table].norms])
        for optimizer in optimizers:
            optimizer.grad_scale, optimizer.found_inf = divisor, skip
            optimizer.step()
        if math.isfinite(size):
            assert norm.item() == pytest.approx(gradient.norm().item(), rel=1e-6)
            gradient /= gradient.norm().clamp(min=1)
            steps += 1
            mean_squares = 0.9 * mean_squares + 0.1 * gradient.square().mean(1, keepdim=True)
            exact -= 0.1 * gradient / ((mean_squares / (1 - 0.9**steps)).sqrt() + 1e-8)

    assert guard.skipped == 2 and sparse_table.grad is None
    assert 0 < (exact == start).all(1).sum() < 30  # some rows were never read
    for table, optimizer in zip((sparse_table, dense_table), optimizers, strict=True):
        assert relative_error(table.detach() - start, exact - start) < 1e-5
        assert relative_error(optimizer.state[table]["row_mean_squares"], mean_squares[:, 0]) < 1e-5


@pytest.mark.gpu
def test_at_full_size_the_kernels_are_exact_repeatable_and_never_wait():
    """The table has more than 2^31 elements."""
    table_rows, width = 3_400_000, 640
    torch.manual_seed(0)
    read, gradients = draw(32768, 50_000, width, "cuda", torch.bfloat16)
    expected = dense(read, gradients, 50_000).flip(0)
    read = table_rows - 1 - read
    results = []
    for _ in range(2):
        table = torch.zeros(table_rows, width, device="cuda")
        optimizer = RowRMSprop([table], lr=1.0, beta=0.99, eps=1e-8)
        torch.cuda.set_sync_debug_mode("error")
        try:
            optimizer.row_gradients = {table: sum_by_row(read, gradients)}
            optimizer.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        results.append(table[-50_000:].clone())
        assert table[:-50_000].norm() == 0
        del table, optimizer
    assert torch.equal(*results)
    assert relative_error(results[0], -expected / (expected.square().mean(1, keepdim=True).sqrt() + 1e-8)) < 1e-5


def stepped(decoder, settings, state=None):
    optimizer = DecoderOptimizer(decoder, settings)
    if state is not None:
        optimizer.load_state_dict(state)
    for weight in decoder.parameters():
        weight.grad = torch.full_like(weight, 0.5)
    optimizer.step()
    return optimizer.state_dict()


@pytest.mark.parametrize(("before", "steps"), [(False, 2), (True, 1)])
def test_adams_second_moment_carries_over_to_rows_and_the_way_back_starts_afresh(before, steps):
    decoder = Decoder(config(layers=1, attention={"value_embeddings": ["token"]}))
    state = stepped(decoder, OptimConfig(sparse_tables=before, weight_decay=0.0))
    state = stepped(decoder, OptimConfig(sparse_tables=not before, weight_decay=0.0), state)
    table = state["state"]["blocks.0.attention.value_embedding.table.weight"]
    assert table["step"] == steps and ("row_mean_squares" in table) != before
    torch.testing.assert_close(*value_tables(decoder), torch.full((128, 64), -2e-3))


def test_unread_rows_decay_too():
    decoder = Decoder(config(layers=1, attention={"value_embeddings": ["token"]}))
    (table,) = value_tables(decoder)
    before = copy.deepcopy(table.data.normal_())
    optimizer = DecoderOptimizer(decoder, OptimConfig(sparse_tables=True, value_embedding_lr=0.1, weight_decay=0.5))
    optimizer.row_gradients = {table: sum_by_row(torch.zeros(1, dtype=torch.int32, device=CPU), torch.ones(1, 64))}
    optimizer.step()
    expected = 0.95 * before
    expected[0] -= 0.1
    torch.testing.assert_close(table.data, expected)
