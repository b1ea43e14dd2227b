"""Build the loss and the objective from plain config values, refusing what cannot work."""

import inspect
from collections.abc import Mapping
from typing import Any

from capstan.refusal import Refusal
from capstan.run.parallel.strategy import Hardware
from losses import LinearCrossEntropy

_OBJECTIVE_KEYS = ("objective", "distill")  # the keys under `loss` that are no arguments of LinearCrossEntropy


def build_loss(settings: Mapping[str, Any], hardware: Hardware) -> LinearCrossEntropy:
    known = [*inspect.signature(LinearCrossEntropy).parameters, *_OBJECTIVE_KEYS]
    for key in settings:
        if key not in known:
            raise Refusal(f"loss.{key} is not a setting. There are: {', '.join(known)}.")
    arguments = {key: value for key, value in settings.items() if key not in _OBJECTIVE_KEYS}
    try:
        loss = LinearCrossEntropy(**arguments)
        loss.choose(hardware.device, hardware.dtype)
    except ValueError as error:
        raise Refusal(str(error)) from error
    return loss
