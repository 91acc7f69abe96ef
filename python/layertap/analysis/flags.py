"""The flags that the studies share."""

from typing import Any

from layertap.views.choices import Combine
from layertap_engine.config.choices import PathLike, Where
from layertap_engine.config.declare import Flags, argument, flag, like
from layertap_engine.config.flags import SITE_NAMES, ExtractFlags
from layertap_engine.config.layers import Layers
from layertap_engine.config.taps import Sites

TRANSFORMS = (
    "none, zscore, center, abtt[:K] (removes K components, by default width/100), whiten[:K] (keeps K, by default all),"
    " drop-rogue[:K] (zeroes K dimensions, by default 3) or erase:COLUMN (LEACE)."
)


class SpaceFlags(Flags):
    """Which of a store's vectors are read."""

    store: Any = argument("A store, or its path.")
    layers: Layers = like(ExtractFlags)
    sites: Sites | None = flag(None, f"all, or some of {SITE_NAMES}. By default the store's first.", "SITES")
    combine: Combine | None = flag(None, "Make one vector of the layers. Otherwise each stands alone.")
    where: Where = like(ExtractFlags)
    transform: Any = flag(None, f"Applied to each layer first: {TRANSFORMS}", "NAME")
    fit_on: Any = flag(None, "Fit the transform on this store, not on all rows of its own.", "STORE")


class WorkFlags(Flags):
    seed: int = flag(0, "For whatever is drawn at random.", least=0)
    threads: int | None = like(ExtractFlags)
    overwrite: bool = flag(False, "Replace files that are already there.")
    quiet: bool = like(ExtractFlags)


class StudyFlags(WorkFlags):
    output: PathLike | None = flag(None, "Also save the result, as JSON for `report --results`.", "FILE")
    plot: PathLike | None = flag(None, "Draw it, as PNG, SVG or PDF.", "FILE")
