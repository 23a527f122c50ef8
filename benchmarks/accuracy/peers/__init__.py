"""Other ways to learn a field. `candidates(ts, xs)` yields (setting, field) over a tuning grid."""
