"""Long results on disk, so that commands share their fits and an interrupted one resumes."""

import re
import sys
import time
from pathlib import Path

import torch


def kept(folder, name, compute):
    """``compute()``, or what it gave before. It returns tensors, numbers or containers of them.

    With no ``folder`` nothing is kept. Empty the folder after changing the code.
    """
    path = Path(folder) / (re.sub(r"\W+", "_", name) + ".pt")
    if folder and path.exists():
        return torch.load(path)
    start = time.process_time()
    result = compute()
    print(f"{name}: {time.process_time() - start:.1f} CPU s", file=sys.stderr, flush=True)
    if folder:
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(result, path)
    return result
