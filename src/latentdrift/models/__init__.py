"""Models that are given or learned."""
