"""The `burnish` command is a C program inside the package; this hands the process over to it."""

import os
import signal
import sys


def main() -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and that would be inherited
    os.execv(os.path.join(os.path.dirname(__file__), "bin", "burnish"), ["burnish", *sys.argv[1:]])


if __name__ == "__main__":
    main()
