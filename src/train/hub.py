"""The files of a Hugging Face model or tokenizer, from a folder or by name (`owner/model[@revision]`)."""

import json
import math
import os
import re
import struct
from collections.abc import Iterable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from train.errors import ConfigError

WEIGHTS, WEIGHT_INDEX = "model.safetensors", "model.safetensors.index.json"

_commits: dict[str, str] = {}  # By source. All files of a model come from one, even if its branch moves.


class Header(NamedTuple):
    """What a safetensors file says of one tensor."""

    file: Path
    dtype: str
    shape: tuple[int, ...]


def located(source: str) -> str:
    """A folder or file by its absolute path, so that it means the same to every process. Not a name."""
    folder = os.path.expanduser(source)
    return os.path.abspath(folder) if os.path.exists(folder) else source


def fetch(source: str, name: str) -> Path | None:
    """None if the source has no such file. The cache comes first, so that compute nodes need no network."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder / name if (folder / name).is_file() else None
    if folder.is_file():
        raise ConfigError(f"{source} is a file. Name its folder, {folder.parent}.")
    if "://" in source:  # It is not shown, since it may hold a password.
        raise ConfigError("A model or a tokenizer is named by its folder or as owner/model, not by a URL.")
    if source.startswith((".", "/", "~")) or source.partition("@")[0].count("/") > 1:
        raise ConfigError(f"There is no folder {source}.")
    return _download(source, name)


def cache_folder() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE).absolute()


def commit_of(source: str) -> str | None:
    """The one that the cache has for a name. None for a folder, and until a first file has been fetched."""
    if source not in _commits and not os.path.exists(os.path.expanduser(source)):
        repository, _, revision = source.partition("@")
        folder = cache_folder() / f"models--{repository.replace('/', '--')}"
        if re.fullmatch("[0-9a-f]{40}", revision):
            pin(source, revision)
        with suppress(OSError, ValueError):
            pin(source, (folder / "refs" / (revision or "main")).read_text().strip())
    return _commits.get(source)


def pin(source: str, commit: str) -> None:
    _commits[source] = commit


@cache
def _download(source: str, name: str) -> Path | None:
    from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache

    repository, _, revision = source.partition("@")
    commit = commit_of(source)
    in_cache = partial(try_to_load_from_cache, repository, revision=commit or revision or None)
    try:
        if cached := in_cache(name):
            return Path(cached) if isinstance(cached, str) else None
        if constants.HF_HUB_OFFLINE and any(map(in_cache, ("config.json", "tokenizer.json"))):
            return None  # What the cache holds of the model is then all there is.
        path = Path(hf_hub_download(repository, name, revision=commit or revision or None))
    except Exception as error:  # The hub's client lets its HTTP library's errors through.
        # A mirror's plain 404 arrives as the cause of an error about the connection.
        answer = getattr(error.__cause__, "response", None)
        from_mirror = (
            isinstance(error, errors.LocalEntryNotFoundError) and answer and answer.status_code == 404
        )
        if from_mirror or isinstance(error, errors.RemoteEntryNotFoundError):
            return None
        cause = " ".join(str(error.__cause__ or error).split()[:40])
        if commit:
            cause += f" Its other files are of commit {commit}. Name another as {repository}@COMMIT."
        raise ConfigError(
            f"{source} is not a folder, and its {name} cannot be fetched from Hugging Face: {cause}\n"
            "Check the name, set HF_TOKEN for a gated model, or download it and name its folder. "
            "HF_HUB_OFFLINE=1 makes do with the cache."
        ) from None
    if commit and commit not in path.parts:  # A mirror may have only the newest.
        raise ConfigError(
            f"The cached files of {source} are of commit {commit}, and the hub sent another's {path}. "
            f"Name the one that you mean, as {repository}@COMMIT."
        )
    return path


def read_json(source: str, name: str) -> dict[str, Any] | None:
    if (path := fetch(source, name)) is None:
        return None
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(f"{path} cannot be read: {error}") from None
    if not isinstance(content, dict):
        raise ConfigError(f"{path} must hold a JSON object.")
    return content


def _bytes_covered(tensors: Iterable[dict[str, Any]]) -> int:
    """Raises `ValueError` unless they lie end to end, each with the room that its shape and type take."""
    covered = 0
    for tensor in sorted(tensors, key=lambda tensor: tensor["data_offsets"]):
        bits = re.search("[0-9]+", tensor["dtype"])  # As in BF16 and F8_E4M3. A BOOL takes a byte.
        end = covered + math.prod(tensor["shape"]) * int(bits[0] if bits else 8) // 8
        if tensor["data_offsets"] != [covered, end]:
            raise ValueError(tensor)
        covered = end
    return covered


def _headers(path: Path) -> dict[str, Header]:
    size = path.stat().st_size
    try:
        with path.open("rb") as file:
            (length,) = struct.unpack("<Q", file.read(8))
            header = json.loads(file.read(length if length < size else 0))
        header.pop("__metadata__", None)
        whole = size == 8 + length + _bytes_covered(header.values())
        found = {name: Header(path, each["dtype"], tuple(each["shape"])) for name, each in header.items()}
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}.") from None
    except (struct.error, ValueError, AttributeError, LookupError, TypeError):
        whole = False
    if not whole:
        raise ConfigError(f"{path} is cut short or damaged, or is a Git LFS pointer. Download it again.")
    return found


def _weight_map(source: str) -> dict[str, str]:
    """The file of each tensor. As in `transformers`, a single file wins over an index, and needs no map."""
    if fetch(source, WEIGHTS):
        return {}
    if (index := read_json(source, WEIGHT_INDEX)) is None:
        raise ConfigError(
            f"{source} has no {WEIGHTS}. Pickled weights are not read: `save_pretrained` converts them."
        )
    files = index.get("weight_map")
    if not (isinstance(files, dict) and files and all(isinstance(name, str) for name in files.values())):
        raise ConfigError(f"The {WEIGHT_INDEX} of {source} has no weight_map from tensors to files.")
    return files


def read_headers(source: str) -> dict[str, Header]:
    """Download the weights that are missing, check that each file is whole, and describe each tensor."""
    headers: dict[str, Header] = {}
    files = _weight_map(source)
    for shard in sorted(set(files.values())) or [WEIGHTS]:
        if (path := fetch(source, shard)) is None:
            raise ConfigError(f"{source} lacks {shard}, which its {WEIGHT_INDEX} lists.")
        # Of a tensor that is stored twice, the index says which counts.
        headers |= {
            n: each for n, each in _headers(path).items() if n not in headers or files.get(n) == shard
        }
    return headers


def fetch_weights(source: str) -> dict[str, Path]:
    """The file of each tensor."""
    return {name: header.file for name, header in read_headers(source).items()}
