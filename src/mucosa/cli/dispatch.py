"""Passes a command's parameters to its API function."""

import sys
from typing import Any

import mucosa

_CLI_ONLY_PARAMETERS = ("as_json", "more_data")


def call_api(function_name: str, parameters: dict[str, Any]) -> Any:
    """Call `mucosa.<function_name>` with a command's `locals()`."""
    arguments = {key: value for key, value in parameters.items() if key not in _CLI_ONLY_PARAMETERS}
    if "settings" in arguments:
        from mucosa.recipes.loader import parse_settings

        arguments["settings"] = parse_settings(arguments["settings"] or [])
    try:
        return getattr(mucosa, function_name)(**arguments)
    except KeyboardInterrupt:
        print("Stopped. Run the same command again to continue.", file=sys.stderr)
        raise
