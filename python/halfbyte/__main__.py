"""The `halfbyte` command."""

import sys

from halfbyte._native import run_command


def main() -> int:
    return run_command(["halfbyte", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
