"""The one exception that the command line reports without a traceback."""


class UserError(ValueError):
    """A mistake in a recipe, a file or an argument. The message names the cause and the fix."""
