"""The saved files: one container, and a codec for each kind over plain records."""
