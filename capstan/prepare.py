"""Tokenize a run's data ahead of time, and print what it holds.

    python -m capstan prepare experiment=small data.path=corpus/

Takes the overrides of `train`. The result is JSON, over training and validation data together:

    documents, tokens   tokens are counted without end-of-text
    bytes               of the texts, in UTF-8
    skipped             empty rows, and bad rows under data.on_error=skip
    sha256              of the documents' tokens, each document followed by end-of-text
"""

import hashlib
import json

from capstan.config import compose, resolve, run_length, use_recipe
from capstan.refusal import refusals


def main(arguments: list[str]) -> None:
    if {"-h", "--help"} & set(arguments):
        print(__doc__)
        return
    use_recipe()
    from data.corpus import Corpus

    with refusals():
        config = resolve(compose(arguments))
        steps, _ = run_length(config)
        settings = config["data"]
        total_tokens = steps * settings.pop("global_batch_size") * settings["seq_len"]
        del settings["batch_size"], settings["num_workers"]
        corpus = Corpus(**settings, seed=config["seed"], cache_dir=config["cache_dir"], total_tokens=total_tokens)
        stores = corpus.stores()

    manifests = [store.manifest for store in stores]
    sha256 = manifests[0].sha256
    if sha256 is None or len(stores) > 1:
        digest = hashlib.sha256()
        for store in stores:
            digest.update(store.tokens.data)
        sha256 = digest.hexdigest()
    counts = {key: sum(getattr(manifest, key) for manifest in manifests) for key in ("documents", "tokens", "bytes")}
    skipped = sum(manifest.empty_rows + manifest.bad_rows for manifest in manifests)
    print(json.dumps(counts | {"skipped": skipped, "sha256": sha256}))
