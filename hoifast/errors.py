"""The failures that hoifast explains. Each message is one line with the cause and the remedy."""


class HoifastError(Exception):
    """Something failed for a known reason. The command line exits with 1."""


class InputError(HoifastError, ValueError):
    """The caller's input is refused. The command line exits with 2."""
