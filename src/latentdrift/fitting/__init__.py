"""Maximum-likelihood estimation of a model's parameters."""
