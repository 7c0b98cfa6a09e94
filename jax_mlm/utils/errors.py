"""The errors that are explained to the user, and the checks that raise them."""


class InputError(ValueError):
    """A bad file, setting or argument. The message names the cause; the command line prints only that."""


class TrainingError(RuntimeError):
    """A run cannot go on: it diverged, or ran out of memory or disk. The message says what helps."""


class TruncationWarning(UserWarning):
    """Some texts were longer than the model's limit."""


def one_line(error: BaseException) -> str:
    """The type and the start of an error from another library, to be quoted in one of our messages."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}".removesuffix(": ")


def http_status(error: Exception) -> int | None:
    """The status of the server's answer that led to an error, if there was one."""
    for cause in (error, error.__cause__):
        response = getattr(cause, "response", None)
        if response is not None:
            return response.status_code
    return None


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


def require_at_least(config: object, minimum: float, *names: str) -> None:
    """Checks fields of a config; a field that is None passes."""
    for name in names:
        value = getattr(config, name)
        require(value is None or value >= minimum, f"{name} must be at least {minimum}, got {value}")


def require_share(config: object, *names: str) -> None:
    """Checks that fields of a config lie in [0, 1]; a field that is None passes."""
    for name in names:
        value = getattr(config, name)
        require(value is None or 0 <= value <= 1, f"{name} must be between 0 and 1, got {value}")
