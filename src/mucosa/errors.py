"""The error and the warning that users see."""

from __future__ import annotations


class InputError(ValueError):
    """Invalid input. The message names the file or option, and the remedy. The command line exits with 2."""


class ResultWarning(str):
    """The text of a warning about a result. Programs select warnings by `kind`, never by their wording."""

    kind: str

    def __new__(cls, message: str, kind: str = "other") -> ResultWarning:
        warning = super().__new__(cls, message)
        warning.kind = kind
        return warning
