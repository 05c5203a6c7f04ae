"""Simulators with known equations, and the perturbations injected into them."""
