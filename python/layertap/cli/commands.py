"""All the commands. Each passes its flags to the function of the same name, and prints the result."""

import gc
import logging
import sys
from functools import partial
from importlib import import_module
from typing import Any

import click

import layertap
from layertap.flags import studies, tools
from layertap_engine.config.declare import Flags, dashed
from layertap_engine.config.flags import ExtractFlags
from layertap_engine.config.layers import format_layers
from layertap_engine.system.errors import log, printable
from .options import Command

FLAGS: dict[str, type[Flags]] = {
    "extract": ExtractFlags,
    "info": tools.InfoFlags,
    "label": tools.LabelFlags,
    "stats": studies.StatsFlags,
    "probe": studies.ProbeFlags,
    "geometry": studies.GeometryFlags,
    "senses": studies.SensesFlags,
    "change": studies.ChangeFlags,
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
    _import_quickly(function)
    if function == "extract":
        _print_result(layertap.info(layertap.extract(**flags)), as_json)
    elif function == "info":
        _run_info(flags, as_json)
    else:
        _print_result(getattr(layertap, function)(**flags), as_json)


def _run_info(flags: dict[str, Any], as_json: bool) -> None:
    """Describe the store, and then fail if --verify or --audit has found a fault."""
    from layertap_engine.store.state import DamagedManifest

    try:
        result = layertap.info(**flags)
    except DamagedManifest as error:
        if flags.get("verify"):  # Damage is then a finding, with exit code 1, and not bad input.
            raise layertap.LayertapError(str(error)) from None
        raise
    _print_result(result, as_json)
    if flags.get("verify") and not result.complete:
        parts = format_layers(sorted({*result.missing_parts, *(result.damaged_parts or ())}))
        lost = ", ".join([f"parts {parts}", *result.damaged_files] if parts else result.damaged_files)
        command = "`layertap label --overwrite`" if lost.startswith("labels/") else "`layertap extract`"
        raise layertap.LayertapError(f"Missing or damaged: {lost}. Run the same {command} to rebuild them.")
    if result.audit and (faults := result.audit.faults):
        raise layertap.LayertapError(
            f"{' '.join(faults)} Look for damage with --verify, or extract again with --precision exact."
        )


def _print_result(result: object, as_json: bool) -> None:
    """Print what a command's function returned, which is either a `Result` or the path that it wrote."""
    from layertap.output.results import Result, to_json
    from layertap.output.text import to_text

    if isinstance(result, Result):
        click.echo(to_json(result) if as_json else to_text(result.sheet()))
    else:
        click.echo(to_json({"path": str(result)}) if as_json else printable(str(result)))


class _HideOptionalImports:
    """An import hook that hides pandas and SciPy.

    pyarrow imports pandas if it can, which takes half a second, and Numba imports SciPy. No command needs them to.
    """

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if name in ("pandas", "scipy"):
            raise ModuleNotFoundError(name)


def _import_quickly(function: str) -> None:
    """Import what a command needs. These shortcuts affect the whole process, so only the command line takes them."""
    gc.disable()  # Imports make many objects and little garbage.
    hook = _HideOptionalImports()
    sys.meta_path.insert(0, hook)
    try:
        import_module("pyarrow").array([])  # pyarrow looks for pandas when it makes its first array.
        import_module("numba")
    finally:
        sys.meta_path.remove(hook)
    getattr(layertap, function)  # The package imports each of its names on first use.
    gc.freeze()
    gc.enable()


class _UnsortedGroup(click.Group):
    """A group whose help lists the commands in the order given. click itself would sort them."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(
    cls=_UnsortedGroup,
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
