"""Statistical tests that distinguish a sensor fault from a change of the plant. A score above 1 is significant."""
