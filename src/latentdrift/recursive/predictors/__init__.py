"""Two ways to predict the next row from a fitted model: from a filtered state, or from the encoder's features."""
