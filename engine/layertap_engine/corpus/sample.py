"""A little varied English, for measuring speed and accuracy."""

from pathlib import Path


def sample_texts() -> list[str]:
    return Path(__file__).with_name("sample.txt").read_text(encoding="utf-8").splitlines()
