"""All the commands. Each passes its flags to the function of the same name, and shows the result."""

import click

from .attention import attention
from .bench import bench
from .cache import cache
from .exports import convert, export_onnx
from .extract import extract, info
from .finetune import finetune
from .geometry import compare, geometry
from .label import label
from .position import position
from .probe import probe
from .report import report
from .search import search
from .senses import senses
from .stats import stats

_STUDIES = stats, probe, geometry, senses, search, compare, position, attention, finetune


class _InOrderOfUse(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(
    cls=_InOrderOfUse,
    commands=[extract, info, label, *_STUDIES, report, convert, export_onnx, bench, cache],
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True, "max_content_width": 110},
)
@click.version_option(package_name="layertap")
def commands() -> None:
    """Every layer of a BERT-like model, one row per word, in Arrow or Parquet.

    \b
    layertap extract treebank.conllu -o treebank.store
    layertap stats treebank.store
    layertap probe treebank.store --target upos
    layertap report treebank.store -o report.html
    """
