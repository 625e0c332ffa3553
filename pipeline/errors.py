"""Failures that a user can mend. Interfaces show their message, and no traceback."""


class SnowglmError(ValueError):
    """Bad input, a bad setting or an unusable output. The message names the cause and place."""


class DivergenceError(SnowglmError):
    """A target's weights blew up, collapsed or failed to converge under a named rule."""
