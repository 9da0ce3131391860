"""The exceptions that memojax raises on purpose, and what libraries raise in its place."""

import contextlib
import os
import re
import zipfile
from collections.abc import Iterator


class UserError(Exception):
    """A fault that the user can mend. The command prints its message as one line and exits with status 2."""


class NothingToTest(UserError):
    """A corpus holds nothing that the model could be asked for."""


def first_line(error: BaseException) -> str:
    """Returns what a library's exception says, short enough to quote in a `UserError`.

    This is not for a library that was handed the user's data, which it may quote. No message shows any of those.
    """
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


def damaged(path: object, error: BaseException) -> UserError:
    """Returns the error for a damaged piece of a run folder, which the same command can make again."""
    return UserError(f"{path} is damaged; delete it and run the command again ({type(error).__name__})")


@contextlib.contextmanager
def reading(path: object) -> Iterator[None]:
    """Turns a library's failure to read a piece of a run folder into the `damaged` error."""
    try:
        yield
    except PermissionError:
        raise
    except (OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile) as error:
        raise damaged(path, error) from None


@contextlib.contextmanager
def tensorstore_writing() -> Iterator[None]:
    """TensorStore reports even a full disk as a ValueError, with the system's code at the end of a long text."""
    try:
        yield
    except ValueError as error:
        code = re.search(r"os_error_code='(\d+)'", str(error))
        raise (OSError(int(code[1]), os.strerror(int(code[1]))) if code else OSError(str(error))) from error
