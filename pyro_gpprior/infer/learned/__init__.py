"""A hidden layer that is learned, for rough functions of many rows."""
