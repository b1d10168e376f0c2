"""Defines the failures that reach the user as a message, not as a traceback."""


class AutoschedError(Exception):
    """The work failed. The command exits with status 1."""


class InputError(AutoschedError, ValueError):
    """A file or an argument cannot be used. The command exits with status 2."""


class BuildError(AutoschedError):
    """The compiler refused a schedule, or one of its stages."""
