"""Hand-over to training and inference."""
