import os

# Peers and child processes share the GPU, of which JAX would otherwise take three quarters.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
