"""Name the extra that a choice on the command line needs, where Hydra would only miss one of its own files."""

from collections.abc import Sequence
from importlib import import_module

from capstan.refusal import Refusal

# By choice: the extra, the package in it, and that package's module.
_SUBMITIT = ("submitit", "hydra-submitit-launcher", "hydra_plugins.hydra_submitit_launcher")
_NEEDS = {
    "launcher=local": _SUBMITIT,
    "launcher=slurm": _SUBMITIT,
    "search=optuna": ("optuna", "hydra-optuna-sweeper", "hydra_plugins.hydra_optuna_sweeper"),
    "logger=tensorboard": ("tensorboard", "tensorboard", "tensorboard"),
}


def require_extras(arguments: Sequence[str]) -> None:
    for argument in arguments:
        if argument.lstrip("+") not in _NEEDS:
            continue
        extra, package, module = _NEEDS[argument.lstrip("+")]
        try:
            import_module(module)
        except ModuleNotFoundError:
            raise Refusal(
                f"{argument} needs {package}. Install Capstan's `{extra}` extra, or: pip install {package}"
            ) from None
