"""The table and chart of a sweep of `experiment=ablations`: mean bits per byte, and the seeds' range.

python -m benchmarks.ablations RUNS [--chart FILE]
"""

import argparse
import json
import statistics
from collections import defaultdict
from pathlib import Path

from matplotlib.figure import Figure
from omegaconf import OmegaConf

from capstan.config import RECIPE, compose, flatten, resolve

FILES = sorted((RECIPE / "configs" / "ablation").glob("*.yaml"))
ABLATED = sorted({key for path in FILES for key in flatten(resolve(OmegaConf.load(path)))})


def design(config):
    return tuple(map(flatten(config).get, ABLATED))


def collect(folder):
    """{rate: {ablation: [bits per byte of each seed]}}"""
    names = {design(resolve(compose(["experiment=ablations", f"+ablation={path.stem}"]))): path.stem for path in FILES}
    results = defaultdict(lambda: defaultdict(list))
    for summary in sorted(folder.rglob("summary.json")):
        config = resolve(OmegaConf.load(summary.with_name("config.yaml")))
        if (loss := json.loads(summary.read_text()).get("val/bits_per_byte")) and design(config) in names:
            results[config["optim"]["lr"]][names[design(config)]].append(loss)
    return dict(sorted(results.items()))


def cell(losses):
    return f"{statistics.mean(losses):.3f} ({max(losses) - min(losses):.3f})" if losses else "-"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path)
    parser.add_argument("--chart", type=Path)
    options = parser.parse_args()
    if not (results := collect(options.runs)):
        parser.error(f"{options.runs} holds no validated run of experiment=ablations")
    names = sorted({name for each in results.values() for name in each}, key=lambda name: (name != "full", name))
    print("| `+ablation=` |" + "".join(f" rate {rate:g} |" for rate in results))
    print("| --- " * (1 + len(results)) + "|")
    for name in names:
        print(f"| `{name}` |" + "".join(f" {cell(each[name])} |" for each in results.values()))
    if options.chart:
        figure = Figure(figsize=(7, 3), layout="constrained")
        panels = figure.subplots(1, len(results), sharey=True, squeeze=False)[0]
        for axes, (rate, each) in zip(panels, results.items(), strict=True):
            for name in names:
                axes.plot(each[name], [name] * len(each[name]), "o-", color="C3" if name == "full" else "C0")
            axes.set(title=f"rate {rate:g}", xlabel="validation bits per byte")
            axes.grid(alpha=0.3)
        panels[0].invert_yaxis()
        figure.savefig(options.chart, dpi=120)


if __name__ == "__main__":
    main()
