class TransactionError(RuntimeError):
    """A statement would not have committed or rolled back together with the caller's own work."""


class PermanentError(Exception):
    """Raised by a handler, parks the message without more attempts."""
