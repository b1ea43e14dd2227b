"""Two savings for a process that starts many short runs. The test workers and the fork server both make them."""

import gc
import io
import pickle

from omegaconf import OmegaConf


def collect_less_often():
    """Or each full collection walks the million objects of the imported libraries."""
    gc.freeze()
    gc.set_threshold(50_000)


def build_each_config_once():
    """Hydra parses the same two dozen files for every run. They are known by their text, so an edit takes effect."""
    built, load = {}, OmegaConf.load

    def load_once(file):
        if not isinstance(file, io.TextIOWrapper):
            return load(file)
        text = file.read()
        if text not in built:
            file.seek(0)
            built[text] = pickle.dumps(load(file))
        return pickle.loads(built[text])

    OmegaConf.load = staticmethod(load_once)
