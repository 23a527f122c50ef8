"""Learn dx/dt = f(x) + g(x)u from noisy, irregularly sampled trajectories."""

# The public names load on first use, so that the command line starts before JAX does.
import importlib
import typing

if typing.TYPE_CHECKING:
    from ._api import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        if name.startswith("_") and name != "__all__":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        # The first use may be under `jit`, which must not trace what libraries do on import.
        with importlib.import_module("jax").core.eval_context():
            api = importlib.import_module("._api", __name__)
        globals().update({key: getattr(api, key) for key in ("__all__", *api.__all__)})
        if name not in globals():
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*__getattr__("__all__"), *globals()})
