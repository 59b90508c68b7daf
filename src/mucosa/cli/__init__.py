"""The command line."""

import signal
import sys

from mucosa.errors import InputError


def main() -> None:
    from mucosa.cli.app import app

    # SIGTERM raises KeyboardInterrupt as Ctrl-C does, so that partial files are deleted and finished work is kept.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app()
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    except ModuleNotFoundError as error:
        print(
            f"Error: This needs {error.name}.\nInstall Mucosa with all its dependencies, or use an export.",
            file=sys.stderr,
        )
        sys.exit(2)
    except OSError as error:
        print(f"Error: {error}\nFinished work is kept. Fix this, and run the same command again.", file=sys.stderr)
        sys.exit(1)
