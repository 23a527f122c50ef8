"""Markdown tables of stored results, with the targets beside the figures."""
