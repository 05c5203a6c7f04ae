"""Particle filters and their Kalman baselines."""
