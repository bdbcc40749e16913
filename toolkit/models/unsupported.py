"""The error by which a model or a call is sent to a slower way."""


class Unsupported(Exception):
    """This cannot run on our ops exactly as asked. The message is the reason that the user sees."""
