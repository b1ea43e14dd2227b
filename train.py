"""Pretrain a decoder: `python train.py experiment=small optim.lr=6e-4`. Add `-m` to sweep."""

from collections.abc import Sequence

import hydra
from omegaconf import DictConfig

from capstan.commands.launch import launch, run_job
from capstan.config import planned_length, refuse_unknown_keys, resolve


def train(cfg: DictConfig, command: Sequence[str] = ()) -> float:
    """Run one training in this process and return its last validation loss.

    `command` is the command line that started it, which a stopped run prints with `resume=`.
    """
    # Imported here: they take seconds, and neither `--help` nor the parent of a sweep needs them.
    import torch

    from capstan.config.auto import with_choices
    from capstan.config.epochs import steps_for_epochs
    from capstan.config.fit import fit_batch
    from capstan.config.objective import build_objective, check_objective
    from capstan.config.parts import build_data, build_loss, build_trainer, choose_hardware
    from capstan.config.start import find_start
    from model import Decoder, DecoderConfig, choose_paths
    from model.module import LanguageModel
    from model.optim import OptimConfig, check_targets

    # 1. Refuse what cannot work, before any download or compile.
    cfg = with_choices(cfg)  # those of experiment=auto
    config = resolve(cfg)  # plain values. `cfg` keeps each setting as it was written.
    steps, tokens = planned_length(config)
    hardware = choose_hardware(config["trainer"])
    optim = OptimConfig.from_dict(config["optim"])
    check_targets(optim, steps or 1)
    without_vocabulary = DecoderConfig.from_dict({**config["model"], "vocab_size": 1})
    choose_paths(without_vocabulary, hardware.device, hardware.dtype)  # only for its refusals
    loss = build_loss(config["loss"], hardware)
    check_objective(config)

    # 2. Find how the run begins: fresh, resumed, or from another run's weights.
    timestamped = "${now:" in str(cfg._get_node("run_dir"))  # Hydra fills that in with the time
    start = find_start(config, steps, timestamped)
    start.run.notes += optim.notices()
    refuse_unknown_keys(cfg, also_known=start.record.get("config", ()))

    with start.claim_folder(owner=hardware.is_rank_zero):
        # 3. Build the parts.
        data = build_data(config, tokens, start.run.resumed, start.tokenizer())
        if steps is None:
            steps = steps_for_epochs(cfg, config, data, resumed=bool(start.run.resumed))
            start.check_length(steps)
        trainer = build_trainer(config, steps, hardware, start.run, command)
        objective = build_objective(config, loss, data.tokenizer, hardware, start.run)
        model_config = DecoderConfig.from_dict({**config["model"], "vocab_size": data.tokenizer.vocab_size})

        sharded = config["trainer"]["strategy"] == "fsdp2"
        auto_batch = config["data"]["batch_size"] == "auto"
        memory = fit_batch(model_config, optim.name, data, hardware, sharded, auto_batch, config, objective)
        start.run.estimates["memory"] = memory
        data.prepare()
        start.check_data(data)

        # 4. Train.
        torch.manual_seed(config["seed"])
        module = LanguageModel(Decoder(model_config), loss, optim, hardware.dtype, config["seed"], objective=objective)
        start.initialize(module)
        return trainer.run(module, data)


@hydra.main(config_path="configs", config_name="config", version_base="1.3")
def main(cfg: DictConfig) -> float:
    return run_job(train, cfg, script=__file__)


if __name__ == "__main__":
    launch(main)
