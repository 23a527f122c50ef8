import atexit
import gc

from ._interrupts import interruptible


def main() -> None:
    # Importing and tracing make many objects that stay, and searching them for cycles is slow.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    with interruptible():
        from ._cli import app

        app(prog_name="sfl")


if __name__ == "__main__":
    main()
