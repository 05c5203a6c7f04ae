"""The experiments and statistical tests behind the studies' claims."""
