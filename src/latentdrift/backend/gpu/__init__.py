"""The Triton backend: each scan becomes one persistent kernel that runs all of its steps."""
