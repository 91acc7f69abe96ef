"""All the commands. Each passes its flags to the function of the same name, and shows the result."""

import click

from layertap.cli.attention import attention
from layertap.cli.bench import bench
from layertap.cli.exports import convert, export_onnx
from layertap.cli.extract import extract, info
from layertap.cli.finetune import finetune
from layertap.cli.geometry import compare, geometry
from layertap.cli.position import position
from layertap.cli.probe import probe
from layertap.cli.report import report
from layertap.cli.senses import senses
from layertap.cli.stats import stats

_STUDIES = stats, probe, geometry, senses, compare, position, attention, finetune


class _InOrderOfUse(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(
    cls=_InOrderOfUse,
    commands=[extract, info, *_STUDIES, report, convert, export_onnx, bench],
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
