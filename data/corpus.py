"""From the data settings to stores, training rows and validation sets. Needs neither torch nor Lightning."""

import copy
import hashlib
import math
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from data.bpe import BPE_SAMPLE_CHARACTERS, bpe_file
from data.cache import cache_folder, key_of, writing_to
from data.chat.answers import LEFT_OUT, WARNINGS
from data.chat.conversations import LISTED_FORMS
from data.errors import DataError, check_choice, check_count, require, say
from data.order import holdout
from data.order.holdout import Validation
from data.order.packing import PACKERS
from data.order.rows import Mixture, SourceRows
from data.parts import READ_KEYS, Part, open_parts
from data.read.records import RULES
from data.read.sources import Source
from data.store.build import prepare_store, store_folders
from data.store.fidelity import warn_of_lost_text
from data.store.tokens import Documents, TokenStore, read_manifest
from data.tokenizer.encoding import Tokenizer, load_tokenizer, local_tokenizer
from model.settings import Fraction

__all__ = ["BPE_SAMPLE_CHARACTERS", "READ_KEYS", "Corpus", "Part", "valid_identity"]

# A stream is read and shuffled in blocks. They double in size up to the largest, so that a short run reads little.
FIRST_BLOCK_TOKENS, LARGEST_BLOCK_TOKENS = 1 << 16, 1 << 27


class Corpus:
    """The constructor only checks the settings, which configs/data/default.yaml explains. The work is done on use.

    `resumed` is the data's identity in a checkpoint: its run keeps the rules and the Hub commits that it began with.
    Without `training`, only `validation` may be used.
    """

    FOR_THE_LOADER = ("global_batch_size", "batch_size", "num_workers")  # the other data settings

    def __init__(
        self,
        path: Any = None,
        valid_path: str | None = None,
        valid_split: str | None = "validation",
        valid_fraction: float = 0.01,
        tokenizer: str | Tokenizer = "bytes",
        end_of_text: str | None = None,
        vocab_size: int | None = None,
        packing: str = "concat",
        seq_len: int = 128,
        seed: int = 0,
        cache_dir: str | Path | None = None,
        total_tokens: float | None = None,
        drop_overlap: bool = False,
        resumed: Mapping[str, Any] | None = None,
        training: bool = True,
        bpe_text: str = "all",
        **reading: Any,
    ) -> None:
        check_choice("bpe_text", bpe_text, ("all", "training"))
        self.bpe_text = bpe_text
        check_choice("packing", packing, tuple(PACKERS))
        check_count("seq_len", seq_len)
        require("data.valid_fraction", valid_fraction, Fraction)
        require("data.drop_overlap", drop_overlap, bool)
        if isinstance(tokenizer, Tokenizer):
            self.tokenizer, tokenizer = tokenizer, "that of the checkpoint"
        elif tokenizer == "bpe":
            check_count("vocab_size", vocab_size, least=257)
        elif vocab_size is not None:
            raise DataError(f"data.vocab_size is for data.tokenizer=bpe. {tokenizer} has its own size.")
        elif tokenizer != "bytes":
            local_tokenizer(str(tokenizer))
        self.tokenizer_name, self.end_of_text, self.vocab_size = str(tokenizer), end_of_text, vocab_size
        self.valid_fraction, self.packing, self.seq_len, self.seed = valid_fraction, packing, seq_len, seed
        self.cache_dir, self.total_tokens = cache_folder(cache_dir), total_tokens
        self.drop_overlap, self.training = drop_overlap, training
        self.rules: int = resumed.get("rules", 1) if resumed else reading.get("rules", RULES)
        self.commits = dict(
            re.findall(r"^([^:\s]+)\S* at revision (\w+),", "\n".join((resumed or {}).get("tokens", ())), re.M)
        )
        shared = {"valid_split": valid_split, **reading, "rules": self.rules}
        self.parts, self.shared_valid = open_parts(path, valid_path, shared, self.cache_dir, training)
        # The validation sets that are given, by name, and the parts that hold some of their own text out.
        self.given = {part.name: part.valid_source for part in self.parts if part.valid_source}
        self.given |= {"valid": self.shared_valid.source} if self.shared_valid else {}
        self.holding = [
            n for n, part in enumerate(self.parts) if valid_fraction and not (part.valid_source or self.shared_valid)
        ]
        self._opened: dict[tuple[Source, int | None], TokenStore] = {}
        self._warned: set[Source] = set()
        self.valid_cap = holdout.MAX_VALID_TOKENS // len(self.parts)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        if self.tokenizer_name != "bpe":
            return load_tokenizer(self.tokenizer_name, self.end_of_text, side_files=self.rules > 2)
        return load_tokenizer(str(bpe_file(self)))

    def with_tokenizer(self, tokenizer: Tokenizer) -> "Corpus":
        """A copy, of a corpus that has not been used yet."""
        other = copy.copy(self)
        other.tokenizer = tokenizer
        other._opened = {}
        return other

    def _store(self, source: Source, targets: int | None = None) -> TokenStore:
        key = source, targets if source.streamed else None
        if key not in self._opened:
            self._keep_commit(source)
            self._opened[key] = store = prepare_store(source, self.tokenizer, self.cache_dir, key[1])
            if store.conversations and self.tokenizer.chat_template is None:
                from data.chat.template import BUILT_IN_TEMPLATE

                self.tokenizer.chat_template = BUILT_IN_TEMPLATE  # so that checkpoints and exports carry it
            if source not in self._warned:
                self._warned.add(source)
                self._warn_of_left_out(source, store)
        return self._opened[key]

    def _warn_of_left_out(self, source: Source, store: TokenStore) -> None:
        for what, count in store.manifest.left_out.items():
            share = f"{count:,} of {store.manifest.documents:,} conversations"
            warning = WARNINGS.get(what, LEFT_OUT).format(template=self.template_name, what=what, share=share)
            say(f"Warning: {source.label}: {warning}")

    @property
    def template_name(self) -> str:
        from data.chat.template import BUILT_IN_TEMPLATE

        return "the built-in" if self.tokenizer.chat_template == BUILT_IN_TEMPLATE else "the tokenizer's"

    def _warn_of_no_conversation(self, stores: list[TokenStore]) -> None:
        expected = any(part.source.settings.prefer_conversations for part in self.parts)
        if expected and self.training and not any(store.conversations for store in stores):
            say(
                "Warning: the data holds no conversation, so every token would be learned, and not only answers. "
                "A special token's name in a text is learned as letters.\n"
                f"A conversation is a row with one of these sets of fields: {LISTED_FORMS}. "
                "If plain text is what you want, set data.prefer_conversations=false."
            )

    def _keep_commit(self, source: Source) -> None:
        """A resumed run names its commit, unless the store that it has been using is still there."""
        if (
            source.streamed
            and (commit := self.commits.get(source.label.partition(":")[0]))
            and not source.settings.revision
        ):
            with writing_to(self.cache_dir):
                manifests = map(read_manifest, store_folders(source, self.tokenizer, self.cache_dir))
                if commit not in [manifest.cursor["commit"] for manifest in manifests if manifest]:
                    source.settings = replace(source.settings, revision=commit)

    def _documents(self, source: Source, targets: int | None = None, strictly: bool = False) -> Documents:
        """Without the conversations that a sequence cannot hold. A longer run may have streamed past `targets`."""
        documents = self._store(source, targets).documents()
        if source.streamed and targets and strictly:
            documents = documents[: int(documents.starts.searchsorted(targets))]
        if not documents.store.conversations:
            return documents
        if documents.lengths.min() > self.seq_len:
            raise DataError(
                f"No conversation of {source.label} fits data.seq_len={self.seq_len}. The shortest needs "
                f"{documents.lengths.min():,}, and the longest {documents.lengths.max():,}."
            )
        return documents[documents.lengths <= self.seq_len]

    @cached_property
    def _cap(self) -> int:
        """The most tokens of each validation set."""
        if self.rules == 1:
            return self.valid_cap
        shares = [(source, 1.0) for source in self.given.values()]  # first, since they are small and so fail early
        shares += [(self.parts[number].source, self.valid_fraction) for number in self.holding]
        return holdout.share_cap(
            [math.inf if source.streamed else share * self._store(source).manifest.tokens for source, share in shares]
        )

    def named_stores(self) -> list[tuple[Source, TokenStore]]:
        """Prepare and open every store of the run: those for training, then those for validation."""
        valid = [(source, self._store(source, self._cap)) for source in self.given.values()]
        training = []
        for number, part in enumerate(self.parts if self.training or self.holding else ()):
            partly = part.source.streamed and self.total_tokens is not None
            training.append(
                (part.source, self.splits()[0][number].documents.store if partly else self._store(part.source))
            )
        return training + valid

    def stores(self) -> list[TokenStore]:
        return [store for _, store in self.named_stores()]

    def validation(self) -> dict[str, Validation]:
        """The validation sets by name. Training text is read only if some of it is held out."""
        return self.splits()[2] if self.holding else self._given_sets

    @cached_property
    def _given_sets(self) -> dict[str, Validation]:
        sets = {}
        for name, source in self.given.items():
            sets[name] = holdout.capped(
                self._documents(source, self._cap), self._cap, source.streamed, self.tokenizer, self.rules
            )
            if any(getattr(part.source, "beside", None) is source for part in self.parts):
                sets[name] = replace(
                    sets[name], origin=sets[name].origin.replace("data.valid_path", "the validation split")
                )
        return sets

    def splits(self) -> tuple[list[SourceRows], Mixture, dict[str, Validation]]:
        """Each source's training rows, how they are mixed, and the validation sets by name."""
        return self._splits

    @cached_property
    def _splits(self) -> tuple[list[SourceRows], Mixture, dict[str, Validation]]:
        given, budget = self._given_sets, math.ceil((self.total_tokens or 0) / self.seq_len)
        wanted = Mixture([part.weight or 1 for part in self.parts], self.rules).rows_taken(budget)
        blocks = [
            self._first_blocks(part.source, rows * self.seq_len) for part, rows in zip(self.parts, wanted, strict=True)
        ]
        while True:  # held-out documents and partial rows can leave a stream's blocks a little short
            rows, held = self._plan(blocks)
            short = [
                n for n, each in enumerate(rows) if each.first_epoch_rows < wanted[n] and _goes_on(each, blocks[n])
            ]
            if not short:
                break
            for number in short:
                blocks[number] = _block_ends(blocks[number][-1] + 1)
        self._count_overlap(rows)
        self._warn_of_no_conversation([each.documents.store for each in rows])
        weights = [part.weight or max(1, each.first_epoch_rows) for part, each in zip(self.parts, rows, strict=True)]
        return rows, Mixture(weights, self.rules), given | {self.parts[n].name: each for n, each in held.items()}

    def _first_blocks(self, source: Source, wanted: int) -> list[int]:
        if not source.streamed:
            return []
        if self.total_tokens is None:
            return _block_ends(len(self._store(source).tokens))
        return _block_ends(wanted + min(self._cap, int(wanted * self.valid_fraction)))

    def _plan(self, blocks: list[list[int]]) -> tuple[list[SourceRows], dict[int, Validation]]:
        sources = [part.source for part in self.parts]
        found = [
            self._documents(each, ends[-1] if ends else None, True) for each, ends in zip(sources, blocks, strict=True)
        ]
        held = {
            n: holdout.draw(found[n], self.valid_fraction, self._cap, sources[n].streamed, self.tokenizer, self.rules)
            for n in self.holding
        }
        rows = []
        for number, documents in enumerate(found):
            barred = [each for n, each in held.items() if n == number or self.rules > 1]
            documents = holdout.without(documents, barred, self._given_hashes if self.drop_overlap else (), self.rules)
            if self.rules > 1 and any(sources[n].streamed for n in held if n != number):
                # What a stream holds out grows with the budget, so all that it could draw stays out from the start.
                documents = documents[documents.column("hash") >= self.valid_fraction * 2.0**64]
            if not len(documents):
                raise DataError(f"{sources[number].label} has too little text: all of it is kept for validation.")
            bounds = np.unique(documents.starts.searchsorted([0, *blocks[number]])).tolist()
            packing = "best_fit" if documents.store.conversations else self.packing
            parts = [slice(*pair) for pair in pairwise(bounds)]
            rows.append(SourceRows(documents, packing, self.seq_len, (self.seed, number), parts))
        return rows, held

    @cached_property
    def _given_hashes(self) -> list[np.ndarray]:
        """Of all given validation texts, also those past the cap. Of a stream, only those before it are known."""
        sets = zip(self.given.values(), self._given_sets.values(), strict=True)
        return [
            each.documents.column("hash") if source.streamed else each.documents.store.index["hash"]
            for source, each in sets
        ]

    def _count_overlap(self, rows: list[SourceRows]) -> None:
        if not self.given:
            return
        valid, indexes = np.concatenate(self._given_hashes), [each.documents.store.index["hash"] for each in rows]
        both = len(np.unique(np.concatenate([hashes[holdout.among(hashes, valid)] for hashes in indexes])))
        found = f"{both:,} of the {len(np.unique(valid)):,} validation texts are also in data.path"
        if both and self.drop_overlap:
            say(f"{found}, and are dropped from training.")
        elif both:
            say(f"Warning: {found}, so the loss looks too good. data.drop_overlap=true drops them from training.")

    @cached_property
    def loses_text(self) -> bool:
        """Whether the tokenizer does, so that bits per byte would be false. It warns once."""
        return warn_of_lost_text(self.tokenizer, self.named_stores())

    def content(self, number: int, store: TokenStore) -> str:
        """Names a source's tokens, whatever its path is and however far it was streamed."""
        source = self.parts[number].source
        less = ""
        if self.drop_overlap and self.given:
            less = f", less the validation texts {key_of(np.unique(np.concatenate(self._given_hashes)).tolist())[:8]}"
        if not source.streamed:
            return f"{store.manifest.sha256}{less}"
        start = hashlib.sha256(store.tokens[:FIRST_BLOCK_TOKENS].data).hexdigest()[:32]
        return f"{source.label} at revision {store.manifest.cursor['commit']}, starting with {start}{less}"


def valid_identity(sets: Mapping[str, Validation], seq_len: int) -> str:
    """Equal for two runs whose validation losses are over the same tokens in the same windows."""
    return key_of([seq_len, [held.digest() for held in sets.values()]])[:16]


def _goes_on(rows: SourceRows, block_ends: list[int]) -> bool:
    """Whether a stream has more after these blocks."""
    store = rows.documents.store
    return bool(block_ends) and not (store.manifest.finished and len(store.tokens) <= block_ends[-1])


def _block_ends(tokens: int) -> list[int]:
    """Where the blocks end that cover the first `tokens` tokens of a stream."""
    ends = [FIRST_BLOCK_TOKENS]
    while ends[-1] < tokens:
        ends.append(ends[-1] + min(ends[-1], LARGEST_BLOCK_TOKENS))
    return ends
