"""Importing what only an extra installs."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def needs_extra(extra: str, feature: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        message = f'{feature} needs {error.name}. Install the "abreast[{extra}]" extra.'
        raise ModuleNotFoundError(message, name=error.name) from error
