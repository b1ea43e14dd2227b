"""What was read, in words: the opening lines of a run, and the summary and sample documents of `prepare`."""

import re
from collections.abc import Iterator
from contextlib import closing
from itertools import groupby, islice
from pathlib import Path

import numpy as np
from rich.filesize import decimal

from data.corpus import Corpus
from data.errors import DataError, say
from data.read.sources import LocalSource, Source
from data.store.build import content_hash, skipped_note
from data.store.tokens import Documents
from data.tokenizer.encoding import Tokenizer

MANY_EPOCHS = 10
# A validation set is remarked on if it has few tokens or few documents, unless these are very long.
FEW_VALID_TOKENS, FEW_VALID_DOCUMENTS, MANY_VALID_TOKENS = 2_000, 20, 100_000
SHOWN_TOKENS = 2000  # of a document
NAMED_FILES = 5
CONTROL = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f]")  # a text must not steer the terminal


def describe_run(corpus: Corpus, sequences: int, regularised: bool = False) -> dict[str, str]:
    """The opening lines of a run that takes that many sequences. It warns of a source read too often, or never."""
    sources, mixture, validation = corpus.splits()
    lines = {"tokenizer": f"{corpus.tokenizer_name}, {corpus.tokenizer.vocab_size:,} tokens"}
    for part, source, rows in zip(corpus.parts, sources, mixture.rows_taken(sequences), strict=True):
        suffix = f" ({part.name})" if len(sources) > 1 else ""
        documents, store, epochs = source.documents, source.documents.store, rows / source.first_epoch_rows
        lines["data" + suffix] = f"{part.source.label}: {_counts(documents)}{skipped_note(store.manifest)}"
        lines["packing" + suffix] = (
            f"{'best_fit' if store.conversations else corpus.packing}, "
            f"{source.padding() / (source.first_epoch_rows * corpus.seq_len):.2%} padding, "
            f"{source.cut_documents() / len(documents):.1%} of documents cut"
        )
        lines["epochs" + suffix] = f"{epochs:.2f}" + (
            "" if store.manifest.finished else " of the part that was streamed"
        )
        if epochs > MANY_EPOCHS and not regularised:
            advice = "Set epochs=4, or leave the length and model.dropout to experiment=auto"
            lines["epochs" + suffix] += f" (warning: the model may learn this text by heart. {advice})"
        elif sequences and not rows:
            say(f"Warning: at its weight, {part.source.label} gives no sequence in a run of this length.")
    for name, held in validation.items():
        lines["validation" + (f" ({name})" if len(validation) > 1 else "")] = (
            f"{_counts(held.documents)} ({held.origin}){_remark_if_small(held.documents, name in corpus.given)}"
        )
    return lines | _describe_stores(corpus)


def _remark_if_small(documents: Documents, is_given: bool) -> str:
    tokens = int(documents.lengths.sum())
    if tokens >= MANY_VALID_TOKENS or (tokens >= FEW_VALID_TOKENS and len(documents) >= FEW_VALID_DOCUMENTS):
        return ""
    advice = "Give more validation text" if is_given else "Raise data.valid_fraction, or set data.valid_path"
    enough = f"{FEW_VALID_TOKENS:,} tokens in {FEW_VALID_DOCUMENTS} documents, or {MANY_VALID_TOKENS:,} in fewer"
    return f". That is too small to go by: its loss may rank two models the wrong way. {advice}, for {enough}"


def _describe_stores(corpus: Corpus) -> dict[str, str]:
    stores, lines = list({store.folder: store for store in corpus.stores()}.values()), {}
    if lengths := [store.documents().lengths for store in stores if store.conversations]:
        each = np.concatenate(lengths)
        too_long = np.count_nonzero(each > corpus.seq_len)
        lines["conversations"] = (
            f"{corpus.template_name} template, loss on the answers; {too_long:,} of {len(each):,} are too long for "
            f"data.seq_len={corpus.seq_len}" + (f" and left out (the longest needs {each.max():,})" if too_long else "")
        )
    size = sum(sum(store.manifest.file_sizes().values()) for store in stores)
    return lines | {"cache": f"{decimal(size)} in {corpus.cache_dir}"}


def _counts(documents: Documents) -> str:
    if documents.store.conversations:
        return f"{len(documents):,} conversations, {documents.lengths.sum() + len(documents):,} tokens"
    return f"{len(documents):,} documents, {documents.lengths.sum() - len(documents):,} tokens"


def summarize(corpus: Corpus) -> Iterator[tuple[str, str]]:
    """Each source's files and figures, and then the splits."""
    for source, store in corpus.named_stores():
        manifest, index = store.manifest, store.index
        yield "source", f"{source.label}: {_counts(store.documents())}{skipped_note(manifest)}"
        if isinstance(source, LocalSource):
            yield "  files used", _some(source.files, source)
            if not any(getattr(part.source, "beside", None) is source for part in corpus.parts):
                for reason, files in source.listing.left_out.items():
                    if files:
                        yield "  left out", f"{reason}: {_some(files, source)}"
        percentiles = np.percentile(index["tokens"], [0, 10, 50, 90, 99, 100], method="nearest").tolist()
        names = "shortest", "p10", "median", "p90", "p99", "longest"
        yield "  length in tokens", ", ".join(f"{name} {n:,}" for name, n in zip(names, percentiles, strict=True))
        learned = np.count_nonzero(store.tokens >= 0) - manifest.documents if store.conversations else manifest.tokens
        if store.conversations:
            yield "  answer tokens", f"{learned:,} ({learned / manifest.tokens:.1%})"
        yield "  bytes per token", f"{manifest.bytes / max(1, learned):.2f}"
        copies = manifest.documents - len(np.unique(index["hash"]))
        yield "  exact duplicates", f"{copies / manifest.documents:.1%} ({copies:,} documents)"
    if corpus.loses_text:
        yield "tokenizer", "loses text, so bits per byte are not reported"
    try:
        sources, _, validation = corpus.splits()
    except DataError as error:  # the tokens can still serve `eval`, or a run with other settings
        yield "splits", f"none with these settings. {error}"
        return
    for part, rows in zip(corpus.parts, sources, strict=True):
        yield "train split", f"{part.name}: {_counts(rows.documents)}"
    for name, held in validation.items():
        remark = _remark_if_small(held.documents, name in corpus.given)
        yield "validation split", f"{name}: {_counts(held.documents)} ({held.origin}){remark}"
    yield from _describe_stores(corpus).items()


def _some(files: list[str], source: LocalSource) -> str:
    names = [str(Path(file).relative_to(source.listing.root)) for file in files[:NAMED_FILES]]
    return ", ".join(names) + (f" and {len(files) - NAMED_FILES:,} more" if len(files) > NAMED_FILES else "")


def show_documents(corpus: Corpus, count: int) -> Iterator[str]:
    """Training documents, decoded from their tokens, from files all over each source."""
    sources = corpus.splits()[0]
    for number, (part, rows) in enumerate(zip(corpus.parts, sources, strict=True)):
        share = len(range(number, count, len(sources)))
        for file, document in _find(part.source, rows.documents, share) if share else ():
            length = int(rows.documents.lengths[document])
            text = _as_trained(rows.documents, document, min(length, SHOWN_TOKENS), corpus.tokenizer)
            rest = f"\n[and {length - SHOWN_TOKENS:,} more tokens]" if length > SHOWN_TOKENS else ""
            yield CONTROL.sub(lambda found: repr(found[0])[1:-1], f"--- {file} ({length:,} targets)\n{text}{rest}")


def _find(source: Source, documents: Documents, count: int) -> Iterator[tuple[str, int]]:
    """A store does not know its documents' files, so files are read again and their texts looked up by hash."""
    hashes, shown = documents.column("hash"), set[int]()
    order = np.argsort(hashes, kind="stable")
    ordered = hashes[order]

    def documents_from(file: int) -> Iterator[tuple[str, int]]:
        cursor = (documents.store.manifest.cursor or {}) | {"file": file, "row": 0}
        with closing(source.read(cursor)) as records:  # type: ignore[type-var]
            for record in records:
                if record is None or isinstance(record, DataError):
                    continue
                wanted = np.uint64(content_hash(record))
                copies = order[ordered.searchsorted(wanted) : ordered.searchsorted(wanted, side="right")].tolist()
                if (document := next((each for each in copies if each not in shown), None)) is not None:
                    shown.add(document)
                    yield source.files[source.file_at_hand], document

    count = min(count, len(documents))
    files = 1 if source.streamed or source.pretokenized else len(source.files)
    for file, turns in groupby(files * turn // count for turn in range(count)):
        yield from islice(documents_from(file), len(list(turns)))
    yield from islice(documents_from(0), count - len(shown))


def _as_trained(documents: Documents, document: int, length: int, tokenizer: Tokenizer) -> str:
    """In a conversation, what is learned stands between « and »."""
    inputs, targets = np.empty((2, length), np.int64)
    documents.fill(document, 0, inputs, targets)
    if not documents.store.conversations:
        return tokenizer.decode(targets.tolist())
    start = int(documents.starts[document]) - 1
    stream, text = tokenizer.stream(), ""
    for learned, run in groupby(documents.read(start, start + length + 1).tolist(), lambda token: token >= 0):
        part = "".join(stream.add(max(token, ~token)) for token in run)
        text += f"«{part}»" if learned else part
    return text
