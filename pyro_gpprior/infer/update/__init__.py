"""``posterior.update``: the functions given further rows, at the hyperparameters as they were."""
