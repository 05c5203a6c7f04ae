"""Tensor operations that know nothing of filtering. Each runs on every backend."""
