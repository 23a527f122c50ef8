"""What physical structure gains, and whether the uncertainty is honest."""
