class EngineError(RuntimeError):
    """An engine cannot run this model here. The message names the cause and the remedy."""


class UnsupportedArchitecture(EngineError):
    """A checkpoint uses something that the inference form does not have."""
