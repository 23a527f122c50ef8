from ._interrupts import interruptible


def main() -> None:
    with interruptible():
        from ._cli import app

        app(prog_name="sfl")


if __name__ == "__main__":
    main()
