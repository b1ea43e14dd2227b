import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from model.backends.streams import Streams
from model.optim import muon
from model.optim.muon import NEWTON_SCHULZ, Muon, orthogonalize
from tests.accuracy import relative_error
from tests.model.cases import CPU, CUDA

SHAPES = [(48, 16), (16, 48), (48, 16), (32, 32)]
DEVICES = pytest.mark.parametrize("where", [CPU, pytest.param(CUDA, marks=pytest.mark.gpu)], ids=str)


def train(make, where, before_step=lambda optimizer, weights, step: None):
    """How far three steps move the weights."""
    torch.manual_seed(0)
    start = [torch.randn(shape, device=where) for shape in SHAPES]
    weights = [torch.nn.Parameter(weight.clone()) for weight in start]
    optimizer = make(weights, lr=0.1, weight_decay=0.1)
    for step in range(3):
        for weight in weights:
            weight.grad = torch.randn_like(weight)
        before_step(optimizer, weights, step)
        optimizer.step()
    return [weight.detach() - first for weight, first in zip(weights, start, strict=True)]


@pytest.fixture(autouse=True)
def fresh_compiles():
    """Each shape and set of switches is a compile on a GPU, and Dynamo allows only a few."""
    torch.compiler.reset()


@DEVICES
def test_it_moves_the_weights_as_torch_muon_does(where):
    """torch's iterates in bf16, and is itself about 2% from the exact iteration."""
    theirs = train(
        lambda weights, **options: torch.optim.Muon(weights, adjust_lr_fn="match_rms_adamw", **options), where
    )
    assert max(map(relative_error, train(Muon, where), theirs)) < 0.04


def with_switches(weights, **options):
    return Muon([{"params": weights, "parts": 2}], normuon=True, cautious=True, **options)


class WrittenOut(torch.optim.Optimizer):
    """The same, one half of a weight at a time, as the papers give it."""

    def __init__(self, weights, lr, weight_decay):
        super().__init__(weights, {"lr": lr, "weight_decay": weight_decay})
        self.halves = [(w, half, {"momentum": 0, "squares": 0}) for w in weights for half in (0, 1)]

    @torch.no_grad()
    def step(self):
        for whole, half, state in self.halves:
            weight, grad = whole.chunk(2)[half], whole.grad.chunk(2)[half].double()
            state["momentum"] = 0.95 * state["momentum"] + 0.05 * grad
            direction = 0.05 * grad + 0.95 * state["momentum"]
            update = newton_schulz(direction / direction.norm())
            neurons = update.square().mean(1 if len(weight) >= weight.shape[1] else 0, keepdim=True)
            state["squares"] = 0.9 * state["squares"] + 0.1 * neurons
            even = update / state["squares"].sqrt()
            update = even * update.norm() / even.norm() * 0.2 * max(weight.shape) ** 0.5
            weight -= self.defaults["lr"] * (update + self.defaults["weight_decay"] * weight * (update * weight >= 0))


@DEVICES
def test_split_matrices_normuon_and_cautious_decay_follow_their_formulas(where):
    """In half precision a few updates near 0 change their sign, and with it whether their weight decays."""
    ours, written = train(with_switches, where), train(WrittenOut, where)
    assert max(map(relative_error, ours, written)) < (1e-4 if where == CPU else 0.05)
    assert min(map(relative_error, ours, train(Muon, where))) > 0.2


@DEVICES
@pytest.mark.parametrize("make", [Muon, with_switches])
def test_a_stack_moves_as_its_matrices_would_alone(where, make):
    torch.manual_seed(0)
    stacks = [torch.nn.Parameter(torch.randn(3, *shape, device=where)) for shape in SHAPES[:3]]
    stacks[1].data = stacks[1].data.mT.contiguous().mT  # as a grouped product may want it
    matrices = [torch.nn.Parameter(matrix.clone()) for stack in stacks for matrix in stack.data]
    start = [matrix.detach().clone() for matrix in matrices]
    optimizers = make(stacks, lr=0.1), make(matrices, lr=0.1)
    for _ in range(3):
        for stack in stacks:
            stack.grad = torch.randn_like(stack)
        stacks[0].grad[1] = 0  # an expert without tokens
        for matrix, grad in zip(matrices, (grad for stack in stacks for grad in stack.grad), strict=True):
            matrix.grad = grad.contiguous()
        for optimizer in optimizers:
            optimizer.step()
    ours = [matrix for stack in stacks for matrix in stack.data]
    errors = [relative_error(a - first, b.data - first) for a, b, first in zip(ours, matrices, start, strict=True)]
    assert max(errors) < (1e-4 if where == CPU else 0.05)


@pytest.mark.parametrize(("capability", "has_bf16"), [((7, 5), False), ((8, 6), True)])
def test_only_a_card_that_has_bf16_gets_any(monkeypatch, capability, has_bf16):
    """On tensors that only say that they are on a GPU."""
    seen = set()

    class Dtypes(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            seen.add(getattr(result, "dtype", None))
            return result

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: capability)
    monkeypatch.setattr(muon, "_passes", lambda device, passes=muon._passes: passes(CPU))
    with FakeTensorMode(), Dtypes():
        weight = torch.zeros(8, 4, device="cuda")
        weight.grad = torch.ones_like(weight)
        Muon([weight], lr=0.1).step()
    assert torch.float16 in seen and (torch.bfloat16 in seen) == has_bf16


@DEVICES
@pytest.mark.parametrize("make", [Muon, with_switches])
def test_scaled_gradients_and_skipped_steps_leave_no_trace(where, make):
    def disturb(optimizer, weights, step):
        good = [weight.grad for weight in weights]
        for weight in weights:
            weight.grad = torch.full_like(weight, torch.nan)
        optimizer.grad_scale, optimizer.found_inf = torch.tensor(torch.nan, device=where), torch.ones((), device=where)
        optimizer.step()
        for weight, grad in zip(weights, good, strict=True):
            weight.grad = grad * 4**step
        optimizer.grad_scale, optimizer.found_inf = torch.tensor(4.0**step, device=where), torch.zeros((), device=where)

    torch.testing.assert_close(train(make, where, disturb), train(make, where), atol=0, rtol=0)


@pytest.mark.kernel
@pytest.mark.parametrize("taken", [True, False])
def test_the_kernels_step_as_the_plain_passes_do_in_any_layout(device, taken):
    def step(backend):
        passes, is_taken = muon._passes_of(backend), torch.tensor(taken, device=device)
        gradients, momenta, weights = torch.randn(3, 2, 37, 50, generator=torch.manual_seed(0)).to(device).mT
        updates = gradients.half()
        gradients = gradients if taken else gradients * torch.nan
        directions = passes.advance(list(gradients), list(momenta), 2.0 + is_taken, is_taken, 0.9, torch.float32)
        passes.apply(list(weights), updates, 3.0, 0.1 * is_taken, 0.6, True)
        return directions, momenta, weights

    torch.testing.assert_close(step("triton"), step("torch"))


@pytest.mark.kernel
def test_an_edit_to_the_update_is_not_lost_to_the_kernels(device, monkeypatch):
    monkeypatch.setattr(muon, "triton_obstacle", lambda device: None)
    monkeypatch.setattr(muon, "is_hopper", lambda device: True)
    monkeypatch.setattr(muon, "_backend", muon._backend.__wrapped__)
    assert muon.muon_path(device) == "triton"

    apply = muon._apply
    monkeypatch.setattr(muon, "_apply", lambda weights, updates, *rest: apply(weights, 1.01 * updates, *rest))
    assert muon.muon_path(device).startswith("torch (compiled); left triton, since its weight differs")


@pytest.mark.gpu
def test_on_streams_and_in_graphs_it_steps_bit_for_bit_as_in_turn():
    def side_by_side(*arguments, **settings):
        optimizer = with_switches(*arguments, **settings)
        optimizer.streams = Streams(CUDA)
        return optimizer

    torch.testing.assert_close(train(side_by_side, CUDA), train(with_switches, CUDA), atol=0, rtol=0)


def newton_schulz(x):
    a, b, c = NEWTON_SCHULZ
    for _ in range(5):
        gram = x @ x.mT
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x


@pytest.mark.kernel
@pytest.mark.hopper
@pytest.mark.parametrize(
    ("shape", "decay"),
    [
        ((1, 150, 201), 0.0),
        ((3, 1, 7), 0.0),
        ((2, 40, 40), 0.0),
        ((2, 40, 40), 1.5),
        pytest.param((1, 300, 260), 1.5, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_the_fp16_kernel_is_closer_to_the_exact_iteration_than_bf16_is(shape, decay, device):
    """With `decay`, a few singular values dominate, as a gradient's do."""
    from model.optim.muon_kernel import triton_symmetric_product

    u, values, v = torch.linalg.svd(torch.randn(shape, dtype=torch.float64), full_matrices=False)
    x = u * (values * torch.arange(1.0, values.shape[1] + 1) ** -decay)[:, None] @ v
    x = (x / torch.linalg.matrix_norm(x, keepdim=True)).to(device)
    exact = newton_schulz(x)
    torch.testing.assert_close(orthogonalize(x), exact)
    errors = [
        relative_error(y, exact)
        for y in (orthogonalize(x.half(), triton_symmetric_product), newton_schulz(x.bfloat16()))
    ]
    assert errors[0] < errors[1]
