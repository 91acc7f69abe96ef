import functools
import os
from types import SimpleNamespace

import pytest
from hypothesis import settings

from layertap.cli.main import main
from reference import random_treebank, save_tiny_bert

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LAYERTAP_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("ORT_DISABLE_TELEMETRY", "1")
        yield


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    """The folder of a real BERT with random weights: 3 blocks, width 32, 48 positions."""
    return save_tiny_bert(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="session")
def pretrained():
    """Fetch a hub model. Without a connection the test is skipped, except in CI."""
    from layertap_engine.errors import InputError
    from layertap_engine.models.hub import locate

    def fetch(name):
        try:
            locate(name, None)
        except InputError:
            if os.environ.get("CI"):
                raise
            pytest.skip(f"{name} cannot be downloaded")
        return name

    return fetch


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


@pytest.fixture
def cli(capfd):
    def run(*arguments):
        capfd.readouterr()
        code = 0
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as stop:
            code = stop.code
        out, err = capfd.readouterr()
        return SimpleNamespace(code=code, out=out, err=err)

    return run


@pytest.fixture(scope="session")
def treebank(bert, tmp_path_factory):
    """`treebank(size, seed, **options)` is the store of a random treebank, in several parts. Do not change it."""
    import layertap

    @functools.cache
    def extract(size=150, seed=0, model=bert, **options):
        folder = tmp_path_factory.mktemp("treebank")
        (folder / "a.conllu").write_text(random_treebank(size, seed))
        options = {"backend": "onnx", "part_rows": 300, "quiet": True} | options
        return layertap.extract(folder / "a.conllu", folder / "store", model=model, **options)

    return extract
