"""A Gaussian prior times a Gaussian for each row, in weight space or in function space."""
