"""The errors and the warning that need no other data."""


class AttentionError(ValueError):
    """The base of every error that this package raises."""


class UnknownBackendError(AttentionError):
    """A name matches no registered backend."""


class PluginError(AttentionError):
    """A plugin or one of its declarations is malformed, or claims a name that is taken."""


class AttentionWarning(UserWarning):
    """A setting had no effect."""
