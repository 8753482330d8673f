"""The No-U-Turn sampler on a flat potential, in one process or several."""
