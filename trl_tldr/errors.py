"""The failures that the command line reports without a traceback."""


class UserError(ValueError):
    """A mistake in a recipe, a file or an argument. The message names the cause and the fix."""


class RunStopped(RuntimeError):
    """Training cannot go on, and no setting was at fault. The message says why, and what is kept."""


class Waiting(Exception):
    """The run needs something from people before it can go on. The message says what."""


def is_out_of_memory(error: BaseException) -> bool:
    """A GPU's or the host's. PyTorch has a class for only the first."""
    return isinstance(error, MemoryError) or any(
        words in str(error) for words in ("out of memory", "can't allocate memory", "not enough memory")
    )


def require_above_zero(name: str, value: float | None) -> None:
    if value is not None and not value > 0:
        raise UserError(f"`{name}` is {value}, but must be above 0.")
