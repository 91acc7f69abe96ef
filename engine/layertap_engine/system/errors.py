"""The errors that layertap raises on purpose. Each message is one line, and names the place and the remedy."""


class LayertapError(Exception):
    """Work could not be finished. The command line exits with 1."""


class InputError(LayertapError, ValueError):
    """An argument, a corpus, a model or a store cannot be used as given. The command line exits with 2."""


def first_line(error: BaseException) -> str:
    """Another library's complaint, cut to fit in one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")
