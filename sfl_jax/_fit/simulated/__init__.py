"""Candidates fitted on simulation error: linear, with dense units, or a polished equation."""
