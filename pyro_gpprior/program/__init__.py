"""All that knows how to run a user's model, and to read what a run shows."""
