"""Every error and warning that Popcorn raises."""


class PopcornError(Exception):
    """Base of Popcorn's errors."""


class DeclarationError(PopcornError, TypeError, ValueError):
    """An op or an implementation is declared in a way that Popcorn cannot use."""


class UnknownOpError(PopcornError, KeyError):
    """Its arguments are the key, as in any KeyError, and the message."""

    def __str__(self) -> str:
        return str(self.args[-1])


class DispatchError(PopcornError):
    """A call cannot run as asked."""


class ArgumentError(DispatchError, TypeError, ValueError):
    """A call's arguments do not fit the op's declaration."""


class BackendUnavailableError(DispatchError):
    """The backend is not installed, or cannot run on this machine."""


class BackendVersionError(DispatchError):
    """The backend's library is installed at an unsupported version."""


class StoreError(PopcornError):
    """A records or cache file cannot be read or written."""


class FileFormatError(PopcornError, ValueError):
    """A workload or a file of frozen choices cannot be read."""


class UnvalidatedWarning(UserWarning):
    """A call has no evidence, or only evidence from another shape or environment."""


class FallbackWarning(UserWarning):
    """An automatic choice raised, so the next candidate ran."""


class CacheWarning(UserWarning):
    """Stored evidence was skipped, or new evidence could not be stored."""
