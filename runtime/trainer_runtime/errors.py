"""The one kind of error that is shown to users as a message rather than a traceback."""


class UserError(Exception):
    """Something the user can put right. The message names the cause and the remedy."""
