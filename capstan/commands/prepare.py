"""Tokenize a run's data ahead of time, check its store for damage, and say what it holds.

    python -m capstan prepare experiment=small data.path=corpus/ show=3

Takes the overrides of `train`, and with experiment=auto prints what that would choose on this machine.
show=N prints N documents as they will be trained on, each with its file. Those and a summary of the files, splits and
lengths go to standard error. The result is JSON, over training and validation data:

    documents, tokens   tokens are counted without end-of-text
    bytes               of the texts, in UTF-8
    skipped             empty rows, and bad rows under data.on_error=skip
    sha256              of the documents' tokens, each document followed by end-of-text
"""

import hashlib
import json
import re

from capstan.config import compose, planned_length, resolve
from capstan.refusal import Refusal, refusals


def main(arguments: list[str]) -> None:
    if {"-h", "--help"} & set(arguments):
        print(__doc__)
        return
    from data.corpus import Corpus
    from data.errors import say
    from data.store.build import verify_store
    from data.summary import show_documents, summarize

    with refusals():
        shows = [argument for argument in arguments if re.match(r"\+*show=", argument)]
        show = shows[-1].partition("=")[2] if shows else "0"
        if not show.isdecimal():
            raise Refusal(f"show must be a whole number of documents, such as show=3. Got show={show}.")
        cfg = compose([argument for argument in arguments if argument not in shows])
        if "derived" in cfg:
            from capstan.config.auto import with_choices  # imports torch, to look at the device

            cfg = with_choices(cfg)
        config = resolve(cfg)
        tokens = planned_length(config)[1]
        settings = {key: value for key, value in config["data"].items() if key not in Corpus.FOR_THE_LOADER}
        corpus = Corpus(**settings, seed=config["seed"], cache_dir=config["cache_dir"], total_tokens=tokens)
        stores = corpus.stores()
        for store in stores:
            verify_store(store)
        for document in show_documents(corpus, int(show)) if int(show) else ():
            say(document)
        for name, text in list(summarize(corpus)):
            say(f"{name:<20}{text}")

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
