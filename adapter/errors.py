"""The errors that the library raises."""


class AdapterError(Exception):
    """The base of every error here."""


class InvalidArgument(AdapterError, ValueError):
    """The input is wrong; nothing was written."""


class Unimplemented(AdapterError, NotImplementedError):
    """The problem is valid, but no implementation that was asked takes it."""


class EngineUnavailable(AdapterError):
    """The engine or instruction set cannot run on this machine."""
