"""All the commands. Each passes its flags to the function of the same name, and shows the result."""

import logging
from functools import partial
from typing import Any

import click

import layertap
from layertap.flags import studies, tools
from layertap_engine.config.declare import Flags, dashed
from layertap_engine.config.flags import ExtractFlags
from layertap_engine.config.layers import format_layers
from layertap_engine.system.errors import log
from .options import Command
from .results import show_result
from .startup import load_engine

FLAGS: dict[str, type[Flags]] = {
    "extract": ExtractFlags,
    "info": tools.InfoFlags,
    "label": tools.LabelFlags,
    "stats": studies.StatsFlags,
    "probe": studies.ProbeFlags,
    "geometry": studies.GeometryFlags,
    "senses": studies.SensesFlags,
    "search": studies.SearchFlags,
    "compare": studies.CompareFlags,
    "position": studies.PositionFlags,
    "attention": studies.AttentionFlags,
    "finetune": studies.FinetuneFlags,
    "report": tools.ReportFlags,
    "convert": tools.ConvertFlags,
    "export_onnx": tools.ExportOnnxFlags,
    "bench": tools.BenchFlags,
    "cache": tools.CacheFlags,
}
"""The flags of each public function that is also a command, in the order in which `--help` lists them."""


def _run(function: str, flags: dict[str, Any], as_json: bool) -> None:
    if flags.get("quiet"):
        log.setLevel(logging.WARNING)
    if function == "extract":
        load_engine()
        show_result(layertap.info(layertap.extract(**flags)), as_json)
    elif function == "info":
        _info(flags, as_json)
    else:
        show_result(getattr(layertap, function)(**flags), as_json)


def _info(flags: dict[str, Any], as_json: bool) -> None:
    """Describe the store, and then fail if --verify or --audit has found a fault."""
    from layertap_engine.store.plans import DamagedManifest

    try:
        result = layertap.info(**flags)
    except DamagedManifest as error:
        raise layertap.LayertapError(str(error)) if flags.get("verify") else error from None
    show_result(result, as_json)
    if flags.get("verify") and not result.complete:
        parts = format_layers(sorted({*result.missing_parts, *(result.damaged_parts or ())}))
        lost = ", ".join([f"parts {parts}", *result.damaged_files] if parts else result.damaged_files)
        again = "`layertap label --overwrite`" if lost.startswith("labels/") else "`layertap extract`"
        raise layertap.LayertapError(f"Missing or damaged: {lost}. Run the same {again} to rebuild them.")
    if (audit := result.audit) and audit.error > audit.limit:
        raise layertap.LayertapError(
            f"The audited rows are off by {audit.error:.1e}, over the limit of {audit.limit:.0e}. "
            "Look for damage with --verify, or extract again with --precision exact."
        )


class _InOrderOfUse(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(
    cls=_InOrderOfUse,
    commands=[Command(dashed(function), flags, partial(_run, function)) for function, flags in FLAGS.items()],
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True, "max_content_width": 110},
)
@click.version_option(package_name="layertap")
def commands() -> None:
    """Every layer of a transformer, one row per word, in Arrow or Parquet.

    \b
    layertap extract treebank.conllu -o treebank.store
    layertap stats treebank.store
    layertap probe treebank.store --target upos
    layertap report treebank.store -o report.html
    """
