"""The rows of a fit: its batches, samples and shards."""
