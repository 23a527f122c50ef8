"""Estimating the parameters of a model that the user states."""
