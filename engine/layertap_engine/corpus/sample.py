"""Load the built-in texts that speed and accuracy are measured on. A language model wrote them for layertap."""

from pathlib import Path


def english_texts() -> list[str]:
    """Return English texts.

    The last one goes into the hash of a model that is given as a live module, so it must never change.
    """
    return _read("english")


def calibrating_texts() -> list[str]:
    """Return the texts for calibration, which cover many languages, code, numbers and long texts."""
    return _read("calibrating")


def checking_texts() -> list[str]:
    """Return other texts of the same kinds, so that a calibration is not checked on what it was fitted to."""
    return english_texts() + _read("checking")


def _read(name: str) -> list[str]:
    return (Path(__file__).with_name("samples") / f"{name}.txt").read_text(encoding="utf-8").splitlines()
