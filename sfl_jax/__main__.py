from ._interrupts import interruptible


def main() -> None:
    with interruptible():  # Importing JAX takes seconds, and would turn Ctrl-C into a traceback.
        from ._cli import app
    app(prog_name="sfl")


if __name__ == "__main__":
    main()
