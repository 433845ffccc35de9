"""igl's exception types."""

import sys
from contextlib import suppress
from importlib.util import find_spec


class IGLError(Exception):
    """The base class of igl's errors."""


class IGLConfigError(IGLError, ValueError):
    """An argument, setting, model or text that igl cannot measure."""


class IGLDependencyError(IGLError, ImportError):
    """An optional package is missing."""


def require_nlp_extra(*packages: str) -> None:
    """Raise `IGLDependencyError` unless all `packages` are installed. Imports none of them."""
    for package in packages:
        with suppress(ImportError):
            if sys.modules.get(package) or find_spec(package):
                continue
        remedy = "run `pip install '.[nlp]'` in a clone of igl"
        raise IGLDependencyError(f"measuring needs {package}, which comes with the igl[nlp] extra: {remedy}")


def format_error(error: BaseException) -> str:
    """`error` as one line, for a table or a summary."""
    text = " ".join(str(error).split())
    return text if isinstance(error, IGLError) else f"{type(error).__name__}: {text}"
