import math

import pytest
import torch
import torch.nn.functional as F

from losses import IGNORE_INDEX, LinearCrossEntropy, reference_cross_entropy, sampled
from losses.sampled import sample_head
from model import Decoder
from model.backends.cuda_graph import GraphedStep
from tests.accuracy import relative_error
from tests.model.cases import CPU, CUDA, config

CLASSES, SIZE = 1024, 128


def problem(tokens=96, distinct=40, device="cpu"):
    torch.manual_seed(0)
    states, weight = torch.randn(tokens, 32, device=device), 0.1 * torch.randn(CLASSES, 32, device=device)
    targets = 1 + torch.arange(tokens, device=device) % distinct * 3
    targets[-5:] = IGNORE_INDEX
    return states.requires_grad_(), weight.requires_grad_(), targets


def with_gradients(loss, states, weight, targets):
    objective = loss(states, weight, targets)[0]
    return [objective.detach(), *torch.autograd.grad(objective, (states, weight))]


def written_out(states, weight, targets, size=SIZE):
    """The whole head, with no weight on the classes that the same random numbers leave out."""
    present = torch.isin(torch.arange(len(weight), device=weight.device), targets)
    m, order = int(present.sum()), torch.rand(len(weight), device=weight.device).masked_fill(present, -1)
    bias = torch.where(present, 0.0, -1e4)
    bias[order.topk(size - m).indices] = math.log((len(weight) - m) / (size - m))
    return reference_cross_entropy(states, weight, targets, 0.01, head=lambda x: x.float() @ weight.T + bias)


def test_it_is_the_softmax_over_the_targets_and_the_weighted_draws():
    results = []
    for loss in (LinearCrossEntropy(0.01, sampled_softmax=SIZE), written_out):
        results.append(with_gradients(loss, *problem()))
    torch.testing.assert_close(*results)


def test_the_softmaxs_sum_is_unbiased():
    states, weight, targets = (each.detach() for each in problem())
    samples = (sample_head(states, weight, targets, SIZE) for _ in range(400))
    sums = torch.stack([(sample.states @ sample.weight.T).exp().sum(1) for sample in samples])
    torch.testing.assert_close(sums.mean(0), (states @ weight.T).exp().sum(1), rtol=0.015, atol=0)


def test_scoring_and_a_small_vocabulary_take_every_class():
    (states, weight, targets), loss = problem(), LinearCrossEntropy(sampled_softmax=SIZE)
    whole = F.cross_entropy(states @ weight.T, targets)
    with torch.no_grad():
        torch.testing.assert_close(loss(states, weight, targets)[1], whole)
    torch.testing.assert_close(-loss.token_logprobs(states, weight, targets).sum() / 91, whole)
    torch.testing.assert_close(LinearCrossEntropy(sampled_softmax=CLASSES)(states, weight, targets)[1], whole)
    assert loss.step_metrics() == {}


def test_the_rarest_targets_that_find_no_place_are_counted():
    (states, weight, targets), loss = problem(tokens=205, distinct=150), LinearCrossEntropy(sampled_softmax=SIZE)
    dropped = (sample_head(states, weight, targets, SIZE).targets == IGNORE_INDEX)[:200].nonzero().flatten()
    assert len(dropped) == 22 and dropped.min() >= 50 and dropped.max() < 150  # the others come twice
    assert loss(states, weight, targets)[0].isfinite()
    assert [loss.step_metrics()["train/dropped_targets"] for _ in range(2)] == [22, 0]


def test_a_large_batch_draws_a_sample_for_each_group(monkeypatch):
    monkeypatch.setattr(sampled, "GROUP_TOKENS", 103)
    loss = LinearCrossEntropy(0.01, sampled_softmax=SIZE)
    states, weight, targets = problem(tokens=206, distinct=150)
    got = loss(states.view(2, 103, -1), weight, targets.view(2, -1))[0]
    states, weight, targets = problem(tokens=206, distinct=150)
    halves = [written_out(x, weight, y)[0] for x, y in zip(states.chunk(2), targets.chunk(2), strict=True)]
    torch.testing.assert_close(got, (103 * halves[0] + 98 * halves[1]) / 201)
    assert loss.step_metrics()["train/dropped_targets"] == 0


def test_without_a_target_everything_is_zero():
    states, weight, targets = problem()
    results = with_gradients(LinearCrossEntropy(sampled_softmax=SIZE), states, weight, targets * 0 + IGNORE_INDEX)
    assert not any(result.any() for result in results)


@pytest.mark.parametrize("size", [0, 100, True, 128.0, "all"])
def test_a_bad_size_is_refused(size):
    with pytest.raises(ValueError, match="multiple of 128"):
        LinearCrossEntropy(sampled_softmax=size)


def on_rounded_inputs(fp8, states, weight, targets):
    """The exact loss of a sample, once that is rounded as the products' inputs are."""

    def rounded(x):
        unit = x.abs().max() / 448
        return (x / unit).to(torch.float8_e4m3fn).float() * unit if fp8 else x.bfloat16().float()

    states, weight, targets = sample_head(states.bfloat16(), weight, targets, SIZE)
    return reference_cross_entropy(rounded(states.float()), rounded(weight), targets, 0.01)[0]


def test_rounding_to_fp8_moves_the_loss_by_a_few_hundredths_at_most():
    assert abs(on_rounded_inputs(True, *problem()) - written_out(*problem())[0]) < 0.06


@pytest.mark.gpu
@pytest.mark.parametrize(("fp8", "tolerance"), [(False, 0.01), (True, 0.06)])
def test_the_kernels_compute_it_without_waiting_for_the_gpu(fp8, tolerance):
    loss = LinearCrossEntropy(0.01, fp8=fp8, sampled_softmax=SIZE)
    loss.prepare(torch.device("cuda"), torch.bfloat16)

    def halved(states, *rest):
        return loss(states.bfloat16(), *rest)

    got, expected = (with_gradients(each, *problem(device="cuda")) for each in (halved, written_out))
    assert abs(got[0] - on_rounded_inputs(fp8, *problem(device="cuda"))) < 0.02
    assert max(map(relative_error, got[1:], expected[1:])) < tolerance
    inputs = problem(device="cuda")
    try:
        torch.cuda.set_sync_debug_mode("error")
        with_gradients(halved, *inputs), loss.step_metrics()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def split_step(states, weight, targets, rank, ranks, micro_batches):
    """The loss and the gradients that one rank adds to a step of `targets` [rows, length]."""
    rows = range(rank, len(targets), ranks)
    micro_rows = math.ceil(math.ceil(len(targets) / ranks) / micro_batches)
    padding = micro_batches * micro_rows - len(rows)
    own_states = F.pad(states[rows], (0, 0, 0, 0, 0, padding)).unflatten(0, (micro_batches, -1))
    own_targets = F.pad(targets[rows], (0, 0, 0, padding), value=IGNORE_INDEX).unflatten(0, (micro_batches, -1))
    loss = LinearCrossEntropy(0.01, sampled_softmax=SIZE)
    loss.prepare(CPU, torch.float32, Decoder(config(2, vocab_size=CLASSES)))
    torch.manual_seed(rank)
    loss.begin_step(own_targets, rows)
    objective = 0
    for index in range(micro_batches):
        loss.begin_micro_batch(index)
        objective += loss(own_states[index], weight, own_targets[index], (targets >= 0).sum())[0]
    return [objective.detach(), *torch.autograd.grad(objective, (states, weight))]


@pytest.mark.parametrize("group_tokens", [1000, 60, 47])
@pytest.mark.parametrize(("ranks", "micro_batches"), [(1, 1), (1, 2), (1, 5), (1, 12), (2, 1), (5, 2), (16, 1)])
def test_a_steps_samples_do_not_depend_on_its_split(group_tokens, ranks, micro_batches, monkeypatch):
    monkeypatch.setattr(sampled, "GROUP_TOKENS", group_tokens)
    states, weight, targets = problem(tokens=180, distinct=100)
    states, targets = states.view(12, 15, -1), targets.view(12, 15)
    torch.manual_seed(0)
    whole = with_gradients(LinearCrossEntropy(0.01, sampled_softmax=SIZE), states, weight, targets)

    # The ranks take turns, twice: the first round collects what each gives to the collectives.
    counts, noises = [], []
    monkeypatch.setattr(sampled.dist, "all_reduce", lambda tensor: counts.append(tensor.clone()))
    monkeypatch.setattr(sampled.dist, "broadcast", lambda tensor, src: noises.append(tensor.clone()))
    for rank in range(ranks):
        split_step(states, weight, targets, rank, ranks, micro_batches)
    monkeypatch.setattr(sampled.dist, "all_reduce", lambda tensor: tensor.copy_(sum(counts)))
    monkeypatch.setattr(sampled.dist, "broadcast", lambda tensor, src: tensor.copy_(noises[src]))
    parts = [split_step(states, weight, targets, rank, ranks, micro_batches) for rank in range(ranks)]
    exactly = {"rtol": 0, "atol": 0} if ranks == micro_batches == 1 else {}
    torch.testing.assert_close([sum(terms) for terms in zip(*parts, strict=True)], whole, **exactly)


def test_targets_other_than_the_steps_are_still_in_the_sample():
    states, weight, targets = problem()
    loss = LinearCrossEntropy(sampled_softmax=SIZE)
    loss.prepare(CPU, torch.float32, Decoder(config(2, vocab_size=CLASSES)))
    loss.begin_step(targets.view(1, 1, -1), range(1))
    loss.begin_micro_batch(0)
    loss(states, weight, targets.abs() + 500)
    loss(states[:9], weight, targets[:9] + 700)
    assert loss.step_metrics()["train/dropped_targets"] == 0


@pytest.mark.gpu
def test_a_cuda_graph_takes_each_micro_batchs_sample(monkeypatch):
    monkeypatch.setattr(sampled, "GROUP_TOKENS", 48)
    states, weight, targets = problem(device="cuda")
    states = states.detach()
    loss = LinearCrossEntropy(0.01, sampled_softmax=SIZE)
    loss.prepare(CUDA, torch.float32, Decoder(config(2, vocab_size=CLASSES)).cuda())

    def step(states, targets):
        objective = loss(states, weight, targets, 91)[0]
        objective.backward()
        return objective.detach()

    graphed = GraphedStep(step, [weight])
    for seed in (1, 2):
        torch.manual_seed(seed)
        whole = LinearCrossEntropy(0.01, sampled_softmax=SIZE)(states, weight, targets)[0]
        expected = whole.item(), torch.autograd.grad(whole, weight)[0]
        del whole  # its autograd graph would tie the weight's gradient to this stream
        torch.manual_seed(seed)
        weight.grad, total = None, 0
        loss.begin_step(targets.view(3, 2, 16), range(6))
        for index, micro_batch in enumerate(zip(states.chunk(3), targets.chunk(3), strict=True)):
            loss.begin_micro_batch(index)
            total += graphed(*micro_batch).item()
        assert total == pytest.approx(expected[0], abs=1e-5) and relative_error(weight.grad, expected[1]) < 1e-5
