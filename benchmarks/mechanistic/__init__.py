"""Parameter estimation in stated equations, beside least squares on ODE solvers."""
