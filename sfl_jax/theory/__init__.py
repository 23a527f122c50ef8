"""The objects of the error analysis, made computable."""
