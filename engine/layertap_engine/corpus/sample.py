"""Load the built-in texts that speed and accuracy are measured on. A language model wrote them for layertap."""

from pathlib import Path

_PROTEIN_FAMILIES = ("esm",)
"""These models get sequences of amino acids, which are modelled on well-known proteins."""


def english_texts() -> list[str]:
    """Return English texts.

    The last one goes into the hash of a model that is given as a live module, so it must never change.
    """
    return _read("english")


def calibrating_texts(family: str = "") -> list[str]:
    """Return the texts for calibration, which cover many languages, code, numbers and long texts."""
    return _read("proteins")[1::2] if family in _PROTEIN_FAMILIES else _read("calibrating")


def checking_texts(family: str = "") -> list[str]:
    """Return other texts of the same kinds, so that a calibration is not checked on what it was fitted to."""
    return _read("proteins")[::2] if family in _PROTEIN_FAMILIES else english_texts() + _read("checking")


def _read(name: str) -> list[str]:
    return (Path(__file__).with_name("samples") / f"{name}.txt").read_text(encoding="utf-8").splitlines()
