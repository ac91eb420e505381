"""Real text that needs no download: the source and documentation of Python's standard library."""

import hashlib
import os
import random
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path

from train.data.encoding import encode_documents
from train.data.tokenizer import BYTES, load_tokenizer
from train.data.writer import write_dataset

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


def dataset_prefix(tokenizer_source: str | None = None) -> str:
    """Write the text as an indexed dataset, unless it is there. Several processes may do so at once."""
    texts, tokenizer = documents(), load_tokenizer(tokenizer_source or BYTES)
    digest = hashlib.sha256(b"".join(texts) + f"{tokenizer.fingerprint} {tokenizer.end}".encode())
    prefix = str(_cache_folder() / f"python-{digest.hexdigest()[:12]}")
    if not all(os.path.exists(prefix + suffix) for suffix in (".bin", ".idx")):
        decoded = (text.decode(errors="replace") for text in texts)
        write_dataset(
            prefix, encode_documents(decoded, tokenizer, tokenizer.end, 1), tokenizer.vocab_size, {}
        )
    return prefix
