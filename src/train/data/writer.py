"""Write an indexed dataset, byte for byte as Megatron's builder would, but without its index in memory."""

import json
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from train.data import indexed

_LARGEST_SHORT_VOCABULARY = 65499  # Megatron's own threshold for 16-bit tokens.
_BLOCK = 1 << 18


class Encoded(NamedTuple):
    """Some documents, end to end."""

    tokens: np.ndarray
    lengths: np.ndarray


def write_dataset(
    prefix: str, batches: Iterable[Encoded], vocab_size: int, notes: dict[str, Any]
) -> dict[str, Any]:
    """The files appear only once they are whole. Returns the notes, with the counts added."""
    code = 8 if vocab_size <= _LARGEST_SHORT_VOCABULARY else 4
    folder, name = os.path.split(os.path.abspath(prefix))
    with tempfile.TemporaryDirectory(dir=folder, prefix=f"{name}.partial-") as scratch:
        partial = os.path.join(scratch, name)
        with open(f"{partial}.bin", "wb") as tokens, open(f"{partial}.idx", "w+b") as index:
            counts = _write_tokens(batches, indexed.DTYPES[code], tokens, index)
            _finish_index(index, code, counts["documents"])
            for file in (tokens, index):
                file.flush()
                os.fsync(file.fileno())
        stamp = {"version": indexed.NOTES_VERSION, "fingerprint": indexed.fingerprint(partial)}
        notes = stamp | counts | notes
        Path(partial + indexed.NOTES_SUFFIX).write_text(json.dumps(notes, indent=2) + "\n")
        for suffix in (".bin", indexed.NOTES_SUFFIX, ".idx"):
            os.replace(partial + suffix, prefix + suffix)
    return notes


def _write_tokens(
    batches: Iterable[Encoded], dtype: str, tokens: IO[bytes], index: IO[bytes]
) -> dict[str, int]:
    documents = count = largest = 0
    index.seek(indexed.HEADER.size)
    for batch in batches:
        tokens.write(batch.tokens.astype(dtype).data)
        index.write(batch.lengths.astype("<i4").data)
        documents, count = documents + len(batch.lengths), count + len(batch.tokens)
        largest = max(largest, int(batch.tokens.max()))
    return {"documents": documents, "tokens": count, "largest_token": largest}


def _blocks(count: int) -> Iterator[tuple[int, int]]:
    return ((start, min(start + _BLOCK, count)) for start in range(0, count, _BLOCK))


def _finish_index(index: IO[bytes], code: int, documents: int) -> None:
    """The lengths are in the file already. Each document is one sequence."""
    width, offset = np.dtype(indexed.DTYPES[code]).itemsize, 0
    for start, end in _blocks(documents):
        index.seek(indexed.HEADER.size + 4 * start)
        sizes = np.frombuffer(index.read(4 * (end - start)), "<i4").astype("<i8") * width
        index.seek(0, os.SEEK_END)
        index.write((offset + sizes.cumsum() - sizes).data)
        offset += int(sizes.sum())
    for start, end in _blocks(documents + 1):
        index.write(np.arange(start, end, dtype="<i8").data)
    index.seek(0)
    index.write(indexed.HEADER.pack(indexed.MAGIC, indexed.INDEX_VERSION, code, documents, documents + 1))
