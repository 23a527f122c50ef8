"""Estimating the states together with the field: one objective, and one step that lowers it.

`docs/engine.md` derives both.
"""
