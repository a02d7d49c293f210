"""The one exception that is the user's to fix."""


class UserError(ValueError):
    """Bad input or an impossible setting. The command line prints the message alone, with no traceback."""


def one_line(error: BaseException) -> str:
    """A library's error message, fit to quote inside one of ours."""
    return " ".join(str(error).split()) or type(error).__name__
