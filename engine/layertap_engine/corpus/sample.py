"""The built-in texts, for measuring speed and accuracy. They were written for layertap, by a language model."""

from pathlib import Path


def english_texts() -> list[str]:
    """The last goes into a live module's hash, so it must never change."""
    return _read("english")


def calibrating_texts() -> list[str]:
    """Many languages, code, numbers and long texts."""
    return _read("calibrating")


def checking_texts() -> list[str]:
    """The same kinds, but other texts, so that a calibration is not checked on what it was fitted to."""
    return english_texts() + _read("checking")


def _read(name: str) -> list[str]:
    return (Path(__file__).with_name("samples") / f"{name}.txt").read_text(encoding="utf-8").splitlines()
