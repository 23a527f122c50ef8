"""The engine's objective without process noise: the states then follow from each run's start.

That leaves a small dense problem in the starts and in weights that may enter in any way.
`docs/shooting.md` derives it.
"""
