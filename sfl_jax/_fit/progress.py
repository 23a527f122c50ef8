import sys

from tqdm import tqdm


def progress_bar(show: bool | None) -> tqdm:
    """By default it appears after two seconds, and only in a terminal or a notebook."""
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    return tqdm(
        desc="Compiling",
        bar_format="{desc}: {n} steps [{elapsed}]",
        disable=not (watched if show is None else show),
        delay=0 if show else 2,
        leave=False,
    )
