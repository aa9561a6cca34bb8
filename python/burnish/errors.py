"""The exceptions, one for each of burnish.h's status codes."""


class Error(Exception):
    """The base of every exception that Burnish raises."""


class OptionError(Error, ValueError):
    """An unknown option, or a value that it does not take."""


class ModelError(Error, ValueError):
    """A damaged, foreign or inconsistent model or engine."""


class InputError(Error, ValueError):
    """A tensor with the wrong name, type, shape or contents."""


class UnsupportedError(Error):
    """Valid, but beyond what Burnish does or past a stated limit."""


class FileError(Error, OSError):
    """A file could not be read or written."""


class DeviceError(Error):
    """The device is missing, or has failed."""


class OutOfMemoryError(Error, MemoryError):
    """The host or the device has too little memory."""


class InternalError(Error):
    """A fault in Burnish."""


BY_CODE = (
    Error,
    OptionError,
    ModelError,
    InputError,
    UnsupportedError,
    FileError,
    DeviceError,
    OutOfMemoryError,
    Error,
    InternalError,
)
