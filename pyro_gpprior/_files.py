"""One container for everything the library saves: tensors and JSON in a safetensors file."""

import hashlib
import json
import os
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

PathLike = str | os.PathLike[str]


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
    content = safetensors.torch.save({k: _stored(v) for k, v in tensors.items()}, metadata)
    target = Path(path)
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot save to {target}: create the folder {target.parent}.")
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def read(path: PathLike, kind: str, version: int) -> tuple[Any, dict[str, Tensor]]:
    """The description and CPU tensors of a file that ``write`` made."""
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no file {path}. Pass the path given to .save().")
    try:
        with safetensors.safe_open(os.fspath(path), framework="pt") as file:
            metadata = file.metadata() or {}
            _check_header(path, metadata, kind, version)
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path} is cut short, corrupt or not a saved {kind} ({error}). Copy or save it again."
        ) from error
    text = metadata.get("description", "")
    if digest(text, tensors) != metadata.get("sha256"):
        raise ValueError(f"{path} is corrupt: its checksum does not match. Copy or save it again.")
    return json.loads(text), tensors


def _check_header(path: PathLike, metadata: dict[str, str], kind: str, version: int) -> None:
    found = metadata.get("format", "of another program")
    if found != f"pyro_gpprior.{kind}":
        raise ValueError(f"{path} is not a saved {kind}: its format is {found}.")
    stated = metadata.get("version", "")
    if not stated.isdecimal() or int(stated) > version:
        raise ValueError(
            f"{path} has format version {stated!r}, newer than the {version} that this release "
            "reads. Upgrade pyro_gpprior."
        )


def _stored(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
