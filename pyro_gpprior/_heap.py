"""Keep the allocator from handing a loop's temporaries back to the system at every step."""

import torch

_JUST_UNDER_GLIBCS_LIMIT = 31 * 2**20


def warm_heap() -> None:
    """Free one large block, after which glibc reuses the memory of anything smaller.

    Otherwise each rows-by-width temporary faults its pages in anew, which can double a step's time.
    """
    torch.empty(_JUST_UNDER_GLIBCS_LIMIT, dtype=torch.uint8, device="cpu")
