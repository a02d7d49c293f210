"""Errors that are the user's to fix."""


class UserError(ValueError):
    """Bad input or an impossible setting. The command line prints the message alone, with no traceback."""


class MissingTraining(UserError):
    """A run was asked for weights that it has not finished training, or no longer has."""


def one_line(error: BaseException) -> str:
    """A library's error message, fit to quote inside one of ours."""
    return " ".join(str(error).split()) or type(error).__name__
