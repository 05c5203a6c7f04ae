"""Model predictive control on the belief of a filter."""
