"""Time sfl_jax beside its peers and print Markdown tables. The default device is used."""

import argparse
import importlib

import jax

ON_CPU = ("exact", "low_rank", "fit", "training", "smoothing", "simulate", "scaling", "calls")
ON_GPU = ("agreement", "gpytorch", "products", "synchronisation")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(ON_CPU + ON_GPU)}")
    parser.add_argument("--gpu", action="store_true", help="default to the last four")
    parser.add_argument("--shrink", type=int, default=1, help="divide the sizes, for a trial run")
    options = parser.parse_args()
    if unknown := set(options.names) - {*ON_CPU, *ON_GPU}:
        parser.error(f"no benchmark is called {unknown.pop()}")
    jax.config.update("jax_enable_x64", True)
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}")
    for name in options.names or (ON_GPU if options.gpu else ON_CPU):
        module = importlib.import_module(f"{__package__}.{name}")  # Each needs its own peer only.
        print(f"\n## {name}\n\n{module.__doc__.strip()}\n", flush=True)
        module.run(options.shrink)


if __name__ == "__main__":
    main()
