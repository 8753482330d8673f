"""What a transfer produces: the network's structure, its covariance, report and file."""
