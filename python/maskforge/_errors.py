"""The exceptions of the package."""


class Error(RuntimeError):
    """The base of every error that maskforge raises."""


class InputError(Error, ValueError):
    """The caller's file, shape, type or argument is wrong. Nothing was changed."""


class MissError(Error):
    """Under `on_miss="fail"`, the database has no kernel that can run as it is."""
