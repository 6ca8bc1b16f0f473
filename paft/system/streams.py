"""The standard streams of a process that was started without them."""

import os


def occupy() -> None:
    """Open /dev/null as each closed stream.

    Else the next socket or file gets its number, and with it whatever a library prints.
    """
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
