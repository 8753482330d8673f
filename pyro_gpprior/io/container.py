"""One container for everything the library saves: tensors and JSON in a safetensors file."""

import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.metadata import PackageNotFoundError
from importlib.metadata import version as installed_version
from pathlib import Path
from typing import Any

import msgspec
import safetensors
import safetensors.torch
import torch
from torch import Tensor

PathLike = str | os.PathLike[str]

_LONGEST_QUOTE = 300


class WrongArgument(ValueError):
    """The file is sound, but what the caller supplied with it does not fit it."""


class Record(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """A part of a format: plain data, with exactly these keys. It never changes once released."""


def require(condition: Any, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def digest(description: Any, tensors: Mapping[str, Tensor]) -> str:
    """A SHA-256 of JSON-like data and tensors that is the same on every device."""
    sha = hashlib.sha256(json.dumps(description, sort_keys=True).encode())
    for name in sorted(tensors):
        tensor = _stored(tensors[name])
        sha.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        if tensor.numel():
            sha.update(tensor.reshape(-1).view(torch.uint8).numpy().tobytes())
    return sha.hexdigest()


def write(
    path: PathLike, kind: str, version: int, description: Any, tensors: Mapping[str, Tensor]
) -> None:
    """Write atomically: a failure leaves whatever was at ``path`` before."""
    text = json.dumps(description)
    metadata = {
        "format": f"pyro_gpprior.{kind}",
        "version": str(version),
        "description": text,
        "sha256": digest(text, tensors),
    }
    with suppress(PackageNotFoundError):
        metadata["written_by"] = installed_version("pyro-gpprior")
    content = safetensors.torch.save({k: _stored(v) for k, v in tensors.items()}, metadata)
    target = locate(path)
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot save to {path}: create the folder {target.parent}.")
    partial = target.with_name(f".{target.name[:40]}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            with suppress(OSError):  # There may be no old file, or no modes on this disk.
                shutil.copymode(target, partial)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        error.add_note(f"Could not save to {path}. Any file that was there is unchanged.")
        raise
    finally:
        with suppress(OSError):
            partial.unlink()


def locate(path: PathLike) -> Path:
    """Where the bytes are. A rename onto a link or a device would replace that itself."""
    target = Path(os.path.realpath(Path(path).expanduser()))
    if target.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Add the name of a file to the path.")
    if target.exists() and not target.is_file():
        raise OSError(f"{path} is not a regular file. Pass another path.")
    return target


@contextmanager
def reading(path: PathLike, kind: str, newest: int) -> Iterator[tuple[int, Any, dict[str, Tensor]]]:
    """The version, description and CPU tensors of a file, to be interpreted inside the block."""
    if not (source := locate(path)).exists():
        raise FileNotFoundError(f"There is no file {path}. Pass the path given to .save().")
    try:
        with safetensors.safe_open(os.fspath(source), framework="pt") as file:
            metadata = file.metadata() or {}
            _check_header(path, metadata, kind, newest)
            with interpreting(path, kind):
                tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path} is cut short, corrupt or not a saved {kind} ({_short(error)}). "
            "Copy or save it again."
        ) from error
    text = metadata.get("description", "")
    if digest(text, tensors) != metadata.get("sha256"):
        raise ValueError(f"{path} is corrupt: its checksum does not match. Copy or save it again.")
    with interpreting(path, kind):
        yield int(metadata["version"]), json.loads(text), tensors


@contextmanager
def interpreting(path: PathLike, kind: str) -> Iterator[None]:
    """Blame the file for a failure in the block. Anyone can write a valid checksum."""
    try:
        yield
    except (WrongArgument, OSError, MemoryError):
        raise
    except Exception as error:
        cause = _short(error)
        if isinstance(error, KeyError):
            cause = f"{cause} is missing"
        elif isinstance(error, RecursionError):
            cause = "its description is nested too deeply"
        raise ValueError(
            f"{path} is not a valid {kind}: {cause}. It was edited, or written by another "
            "program. Use the original file, or save it again."
        ) from error


def _check_header(path: PathLike, metadata: dict[str, str], kind: str, version: int) -> None:
    found = metadata.get("format", "of another program")
    if found != f"pyro_gpprior.{kind}":
        raise ValueError(
            f"{path} is not a saved {kind}: its format is {_short(found)}. Check the path."
        )
    stated = metadata.get("version", "")
    if not re.fullmatch("[1-9][0-9]{0,17}", stated):
        raise ValueError(
            f"{path} is corrupt: {_short(stated)!r} is no format version. Copy or save it again."
        )
    if int(stated) > version:
        release = f" to {_short(metadata['written_by'])}" if "written_by" in metadata else ""
        raise ValueError(
            f"{path} has format version {stated}, newer than the {version} that this release "
            f"reads. Upgrade pyro_gpprior{release}."
        )


def _short(value: object) -> str:
    text = str(value).partition("\n")[0].rstrip(".")
    return text if len(text) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE]}..."


def _stored(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
