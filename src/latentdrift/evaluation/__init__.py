"""Metrics of estimates and predictions."""
