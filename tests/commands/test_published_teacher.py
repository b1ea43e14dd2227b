"""Distillation from a published model, held to Transformers' logits."""

import pytest
import torch
import torch.nn.functional as F

from capstan.config import compose, resolve
from capstan.config.objective import build_objective
from capstan.refusal import Refusal
from capstan.run.parallel.strategy import choose_hardware
from data import load_tokenizer
from losses import LinearCrossEntropy
from model import Decoder, DecoderConfig, MicroBatch
from tests.commands.test_llama import llama as llama


def test_a_published_teacher_gives_its_own_predictions_for_each_document(llama, chat_tokenizer):
    theirs = llama(vocab_size=400)  # more rows than the tokenizer has tokens
    config = resolve(compose(["experiment=smoke", "+recipe=distill", f"teacher={chat_tokenizer}"]))
    hardware, tokenizer = choose_hardware(config["trainer"]), load_tokenizer(str(chat_tokenizer))
    with pytest.raises(Refusal, match=f"Set data.tokenizer={chat_tokenizer}"):
        build_objective(config, LinearCrossEntropy(), load_tokenizer("bytes"), hardware)
    objective = build_objective(config, LinearCrossEntropy(), tokenizer, hardware)
    objective.prepare(hardware.device, hardware.dtype)

    vocab = tokenizer.vocab_size
    student = Decoder(DecoderConfig.from_dict(config["model"] | {"vocab_size": vocab}))
    tokens, ids = torch.randint(vocab, (1, 20)), torch.tensor([[1] * 8 + [2] * 12])
    log_p = torch.cat([theirs(document).logits[0, :, :vocab] for document in tokens.split([8, 12], 1)]).log_softmax(1)
    log_q = student.logits(student(tokens, ids))[0].log_softmax(1)[:, :vocab]
    kl = objective(student, MicroBatch(tokens, tokens, ids)).metrics["kl"]
    torch.testing.assert_close(kl, F.kl_div(log_q, log_p, log_target=True, reduction="batchmean"))
