import functools
import os
import re
import shutil
import uuid
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import settings

import object_storage
from layertap.cli.main import main
from layertap_engine.system.gpus import gpu_count
from reference import random_treebank, save_tiny_bert

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
if not gpu_count():
    os.environ["TRITON_INTERPRET"] = "1"  # its kernels then run on NumPy


SLOW_FILES = {
    *("convert", "defaults", "extract", "families", "finetune", "folds", "gpu", "probe", "probe_runs", "released"),
    *("released_docs", "remote", "report", "rows", "scale_out", "scores", "writers", "conversations", "chat_templates"),
    *("context", "encoding", "report_contents", "guides"),
}
"""`make quick` leaves out these files of tests, and any test that downloads a model."""


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.stem.removeprefix("test_") in SLOW_FILES or "pretrained" in item.fixturenames:
            item.add_marker("slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not gpu_count():
        pytest.skip("there is no GPU")


@pytest.fixture(autouse=True)
def _no_gpu_unless_marked(request, monkeypatch):
    """Other tests mean the CPU, also on a machine that has a GPU."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr("layertap_engine.system.gpus._driver", lambda: None)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture
def fake_gpus(monkeypatch):
    """The driver reports two GPUs. Nothing can run on them."""

    def count(pointer):
        pointer._obj.value = 2
        return 0

    driver = SimpleNamespace(cuDeviceGetCount=count, cuDeviceGet=lambda handle, gpu: 1)
    monkeypatch.setattr("layertap_engine.system.gpus._driver", lambda: driver)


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
def tiny(tmp_path_factory):
    """`tiny(family, **settings)` is the folder of such a model, with random weights. Do not change it."""
    from tiny import save_tiny

    made = {}

    def folder(family, **settings):
        if (key := repr((family, settings))) not in made:
            made[key] = save_tiny(tmp_path_factory.mktemp(family), family, **settings)
        return made[key]

    return folder


@pytest.fixture(scope="session")
def with_sink(tmp_path_factory):
    """`with_sink(family)` is the folder of a tiny model that has tokens at risk."""
    from tiny import save_with_sink

    return functools.cache(lambda family: save_with_sink(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def chat_model(tiny, tmp_path_factory):
    """`chat_model(style)` is the folder of a tiny model with a chat template in that style. Do not change it."""
    from chat_models import save_chat_model

    return functools.cache(lambda style: save_chat_model(tmp_path_factory.mktemp(style), tiny, style))


@pytest.fixture
def with_template(chat_model, tmp_path):
    """`with_template(template)` is the folder of a tiny chat model that has this template."""

    def copy(template):
        folder = shutil.copytree(chat_model("qwen"), tmp_path / "model", dirs_exist_ok=True)
        (folder / "chat_template.jinja").write_text(template)
        return folder

    return copy


@pytest.fixture(scope="session")
def pretrained():
    """Fetch a hub model. Without a connection the test is skipped, except in CI."""
    from layertap_engine.models.loading.hub import locate
    from layertap_engine.system.errors import InputError

    def fetch(name):
        try:
            locate(name, None)
        except InputError:
            if os.environ.get("CI"):
                raise
            pytest.skip(f"{name} cannot be downloaded")
        return name

    return fetch


@pytest.fixture(scope="session")
def stand_ins(tmp_path_factory):
    """A folder with a small stand-in for each file, store and hub model that the docs name. Do not change it."""
    from doc_examples import save_stand_ins

    return save_stand_ins(tmp_path_factory.mktemp("examples"))


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


@pytest.fixture
def drawn(monkeypatch):
    """What each figure held when it was saved: by each chart's title, its lines, image, dots, text and so on.

    A chart's legend is its own or, if it has none, that of the figure.
    """
    from matplotlib.figure import Figure

    def unwrapped(texts):
        return [text.get_text().replace("\n", " ") for text in texts]

    def describe(axes):
        legends = [axes.legend_] if axes.legend_ else axes.figure.legends
        return SimpleNamespace(
            lines=[[None if y != y else y for y in np.array(line.get_ydata(), float).tolist()] for line in axes.lines],
            image=axes.images[0].get_array().tolist() if axes.images else None,
            dots=[group.get_offsets().tolist() for group in axes.collections],
            ticks=unwrapped(axes.get_xticklabels()),
            legend=[name for legend in legends for name in unwrapped(legend.texts)],
            text=" ".join(unwrapped([*axes.figure.texts, *axes.texts])),
            axes=axes,
        )

    def save(figure, *arguments, **keywords):
        savefig(figure, *arguments, **keywords)
        figures.append({axes.get_title("left").replace("\n", " "): describe(axes) for axes in figure.axes})

    figures, savefig = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", save)
    return figures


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
        err = re.sub(r"(?m)^Compiling kernels .*\n", "", err)  # said in whichever test needs a kernel first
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
        options = {"backend": "onnx", "device": "cpu", "part_rows": 300, "quiet": True} | options
        return layertap.extract(folder / "a.conllu", folder / "store", model=model, **options)

    return extract


@pytest.fixture(scope="session")
def s3_port(tmp_path_factory):
    with object_storage.server(tmp_path_factory.mktemp("s3")) as port:
        yield port


@pytest.fixture
def bucket(s3_port, monkeypatch, tmp_path_factory):
    """A new one, with its `url` and a `client`."""
    import s3fs

    for name, value in object_storage.environment(s3_port).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path_factory.mktemp("temporary")))
    client = s3fs.S3FileSystem(skip_instance_cache=True, use_listings_cache=False)
    client.mkdir(name := uuid.uuid4().hex)
    return SimpleNamespace(url=f"s3://{name}", client=client)
