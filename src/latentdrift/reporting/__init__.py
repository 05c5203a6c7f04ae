"""Result tables, figures, the HTML report, progress bars and Weights & Biases."""
