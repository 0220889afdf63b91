"""The exceptions whose messages are written for users."""


class CriticError(ValueError):
    """Invalid input. The message names the cause and, where there is one, the fix."""


class ModelError(CriticError):
    """A model cannot be downloaded or loaded. This ends a batch, because every job would fail in the same way."""


class DiskFullError(CriticError):
    """There is no space for an output. This ends a batch after the current job."""
