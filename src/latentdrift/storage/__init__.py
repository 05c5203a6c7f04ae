"""Files that the product writes: versioned formats, their migrations, and run directories."""
