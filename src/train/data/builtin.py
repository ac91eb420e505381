"""Real text that needs no download: the source and documentation of Python's standard library."""

import hashlib
import os
import random
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

from train.data import BYTE_END_OF_DOCUMENT

_DOCUMENT_BYTES = 4096


def _sections(text: bytes) -> Iterator[bytes]:
    """Cut at blank lines. With short documents, a small validation share still covers many modules."""
    start = 0
    while start < len(text):
        end = text.find(b"\n\n", start + _DOCUMENT_BYTES) + 1 or len(text)
        yield text[start:end]
        start = end


def documents() -> list[bytes]:
    library = Path(sysconfig.get_path("stdlib"))
    files = [*sorted(library.glob("[a-z]*.py")), *library.glob("pydoc_data/topics.py")]
    sections = [section for file in files for section in _sections(file.read_bytes())]
    random.Random(0).shuffle(sections)
    return sections


def _cache_folder() -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "hydratron")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    except OSError:
        pass
    return Path(tempfile.gettempdir())


def dataset_prefix() -> str:
    """Write the text as an indexed dataset, unless it is there. Several processes may do so at once."""
    texts = documents()
    prefix = _cache_folder() / f"python-{hashlib.sha256(b''.join(texts)).hexdigest()[:12]}"
    if not all(prefix.with_suffix(suffix).exists() for suffix in (".bin", ".idx")):
        with tempfile.TemporaryDirectory(dir=prefix.parent) as scratch:
            builder = IndexedDatasetBuilder(f"{scratch}/text.bin", np.uint16)
            for text in texts:
                tokens = np.append(np.frombuffer(text, np.uint8).astype(np.uint16), BYTE_END_OF_DOCUMENT)
                builder.add_document(tokens, [len(tokens)])
            builder.finalize(f"{scratch}/text.idx")
            for suffix in (".bin", ".idx"):
                os.replace(f"{scratch}/text{suffix}", prefix.with_suffix(suffix))
    return str(prefix)
