"""Distillation against its definition over whole logits in fp64."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from losses import IGNORE_INDEX, LinearCrossEntropy
from losses.distill import Distill, DistillConfig
from losses.objectives import NextToken
from model import Decoder, SettingError
from model.backends.cuda_graph import GraphedStep
from model.layer import MicroBatch
from tests.accuracy import assert_as_accurate, relative_error
from tests.model.cases import CPU, CUDA, config, layout, select

VOCAB, Z = 100, 0.01  # padded to 128
SETTINGS = DistillConfig(weight=0.7, temperature=2.0)


def packed(rows=3, length=40, seed=0, vocab=VOCAB, device=CPU):
    """Some tokens inside the documents have no target either, as in a conversation."""
    generator = torch.Generator().manual_seed(seed)
    ids = layout(random.Random(seed), rows, length)
    inputs, targets = torch.randint(vocab, (2, rows, length), generator=generator)
    ignored = (ids == 0) | (torch.rand(rows, length, generator=generator) < 0.2)
    return MicroBatch(inputs.to(device), targets.masked_fill(ignored, IGNORE_INDEX).to(device), ids.to(device))


def models(attention=None, **settings):
    torch.manual_seed(0)
    student = Decoder(config(2, 32, attention, **settings))
    return student, Decoder(config(3, 32, attention, tie_embeddings=False, init_std=0.3, **settings))


def definition(student, teacher, batch, settings=SETTINGS):
    valid, vocab = batch.targets != IGNORE_INDEX, student.config.vocab_size
    logits = student.logits(student(batch.inputs, batch.document_ids))[valid].double()
    teacher_logits = teacher.logits(teacher(batch.inputs, batch.document_ids))[valid].double().detach()
    log_p = F.log_softmax(teacher_logits[:, :vocab] / settings.temperature, 1)
    log_q = F.log_softmax(logits / settings.temperature, 1)[:, :vocab]
    kl = F.kl_div(log_q, log_p, log_target=True, reduction="batchmean")
    cross_entropy = F.cross_entropy(logits, batch.targets[valid])
    next_token = cross_entropy + Z * logits.logsumexp(1).square().mean()
    return (1 - settings.weight) * next_token + settings.weight * settings.temperature**2 * kl, cross_entropy, kl


def computed(objective, student, batch):
    output = objective(student, batch)
    return output.value, output.metrics["loss"], output.metrics["kl"]


def with_gradients(student, value, *metrics, scale=3.0):
    gradients = torch.autograd.grad(value * scale, list(student.parameters()))
    return [torch.stack([value, *metrics]).detach(), *(gradient / scale for gradient in gradients)]


@pytest.mark.parametrize("settings", [SETTINGS, DistillConfig(), DistillConfig(1, 0.5), DistillConfig(0)])
def test_it_equals_its_definition_on_packed_rows(settings):
    student, teacher = (model.double() for model in models())
    objective = Distill(LinearCrossEntropy(Z, chunk_rows=7), teacher, settings)
    got = with_gradients(student, *computed(objective, student, packed()))
    expected = with_gradients(student, *definition(student, teacher, packed(), settings))
    assert max(map(relative_error, got, expected)) < 1e-12


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_in_half_precision_it_is_as_accurate_as_the_plain_code(dtype, device):
    student, teacher = (model.to(device) for model in models())
    batch = packed(device=device)
    exact_student, exact_teacher = copy.deepcopy(student).double(), copy.deepcopy(teacher).double()
    exact = with_gradients(exact_student, *definition(exact_student, exact_teacher, batch))
    student.compute_dtype = teacher.compute_dtype = dtype
    objective = Distill(LinearCrossEntropy(Z, chunk_rows=32), teacher, SETTINGS)
    got = with_gradients(student, *computed(objective, student, batch), scale=1024.0)
    plain = with_gradients(student, *definition(student, teacher, batch), scale=1024.0)
    assert_as_accurate(got, plain, exact, dtype)


def test_a_teacher_stays_frozen_and_without_dropout():
    student, teacher = models({"dropout": 0.5})
    objective = Distill(LinearCrossEntropy(), teacher).train()
    first = objective(student.eval(), packed()).value
    first.backward()
    assert objective(student, packed()).value == first
    assert all(weight.grad is None for weight in teacher.parameters())


def test_without_a_target_everything_is_zero():
    student, teacher = models()
    batch = packed()._replace(targets=torch.full((3, 40), IGNORE_INDEX))
    results = with_gradients(student, *computed(Distill(LinearCrossEntropy(), teacher), student, batch))
    assert not any(result.any() for result in results)


def test_neither_models_logits_exist_whole():
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), named=None):
            result = function(*arguments, **(named or {}))
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    student, teacher = models(vocab_size=2048)
    objective = Distill(LinearCrossEntropy(chunk_rows=100), teacher)
    with Watch():
        objective(student, packed(10, 40)).value.backward()
    assert max(sizes) == 100 * 2048


def test_a_sampled_softmax_leaves_the_kl_whole():
    student, teacher = models(vocab_size=1000)
    objective = Distill(LinearCrossEntropy(Z, sampled_softmax=256), teacher, SETTINGS)
    _, cross_entropy, kl = computed(objective, student, packed())
    _, whole_cross_entropy, whole_kl = definition(student, teacher, packed())
    assert kl.item() == pytest.approx(whole_kl.item(), rel=1e-5) and abs(cross_entropy - whole_cross_entropy) > 1e-4


def test_a_head_that_is_more_than_a_product_is_refused(monkeypatch):
    monkeypatch.setattr(Decoder, "logits", lambda self, states: torch.tanh(states @ self.head_weight.T))
    with pytest.raises(SettingError, match="more than a product"):
        Distill(LinearCrossEntropy(), models()[1])


def test_the_default_objective_is_the_loss_itself():
    student, batch, loss = models()[0], packed(), LinearCrossEntropy(Z)
    output = NextToken(loss)(student, batch)
    count = int((batch.targets != IGNORE_INDEX).sum())
    direct = loss(student(batch.inputs, batch.document_ids), student.head_weight, batch.targets, float(count))
    got = with_gradients(student, output.value, output.metrics["loss"], output.metrics["z_loss"])
    torch.testing.assert_close(got, with_gradients(student, *direct), rtol=0, atol=0)


@pytest.mark.gpu
def test_compiled_and_replayed_as_a_cuda_graph_it_equals_its_definition():
    plain_student, plain_teacher = (model.cuda() for model in models(vocab_size=50257))
    exact_student, exact_teacher = copy.deepcopy(plain_student).double(), copy.deepcopy(plain_teacher).double()
    plain_student.compute_dtype = plain_teacher.compute_dtype = torch.bfloat16
    student, teacher = (model.cuda() for model in models(select("triton"), vocab_size=50257, compile=True))
    loss = LinearCrossEntropy(Z, chunk_rows=256)
    objective = Distill(loss, teacher, SETTINGS)
    student.prepare(CUDA, torch.bfloat16)
    loss.prepare(CUDA, torch.bfloat16, student)
    assert "torch (compiled); teacher's attention triton" in objective.prepare(CUDA, torch.bfloat16)

    def step(*batch):
        results = computed(objective, student, MicroBatch(*batch))
        results[0].backward()
        return torch.stack(results).detach()

    graphed = GraphedStep(step, student.parameters())  # a wait for the GPU cannot be recorded
    for seed in (0, 1):
        batch = packed(3, 256, seed, 50257, CUDA)
        student.zero_grad()
        got = [graphed(*batch), *(weight.grad for weight in student.parameters())]
        plain = with_gradients(plain_student, *definition(plain_student, plain_teacher, batch))
        exact = with_gradients(exact_student, *definition(exact_student, exact_teacher, batch))
        assert_as_accurate(got, plain, exact, torch.bfloat16)
