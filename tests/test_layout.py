import configparser
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_every_package_has_an_exhaustive_contract():
    (contracts := configparser.ConfigParser()).read(ROOT / ".importlinter")
    covered = {section["containers"] for section in contracts.values() if section.getboolean("exhaustive")}
    files = (file for root in ("python", "engine", "kernels") for file in (ROOT / root).rglob("*.py"))
    assert {".".join(file.relative_to(ROOT).parts[1:-1]) for file in files} == covered
