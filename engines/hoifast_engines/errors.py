class EngineError(RuntimeError):
    """An engine cannot run this model here. The message names the cause and the remedy."""


class UnsupportedArchitecture(EngineError):
    """A checkpoint uses something that the inference form does not have."""


def one_line(error: BaseException) -> str:
    """A library's message, as the cause within one of ours."""
    return " ".join(str(error).split()).rstrip(".")[:500]
