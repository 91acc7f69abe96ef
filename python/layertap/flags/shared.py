"""The flags that several commands share."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, TypeVar, Union

from layertap.views.choices import Combine
from layertap_engine.config.choices import PathLike
from layertap_engine.config.declare import Argument, Flag, Flags
from layertap_engine.config.flags import SITE_NAMES, LayersFlag, QuietFlag, ThreadsFlag, WhereFlag
from layertap_engine.config.layers import Sites
from layertap_engine.system.cpus import limited_threads

if TYPE_CHECKING:
    from layertap.stores.store import Store

TRANSFORMS = (
    "none, zscore, center, abtt[:K] (removes K components, by default width/100), whiten[:K] (keeps K, by default all),"
    " drop-rogue[:K] (zeroes K dimensions, by default 3) or erase:COLUMN (LEACE)."
)

StoreOrPath = Union["Store", PathLike]
StoreArgument = Annotated[StoreOrPath, Argument("A store, or its path.")]
CombineFlag = Annotated[Combine | None, Flag("Combine the layers into one vector. By default each is used alone.")]
OverwriteFlag = Annotated[bool, Flag("Replace files that are already there.")]


class SpaceFlags(Flags, group="Choosing the vectors"):
    layers: LayersFlag = "all"
    sites: Annotated[
        Sites | None,
        Flag(
            f"Which vectors of each layer to read: all, or some of {SITE_NAMES}. "
            "By default, the first of these that the store has.",
            "SITES",
        ),
    ] = None
    combine: CombineFlag = None
    where: WhereFlag = ()
    transform: Annotated[Any, Flag(f"Transform each layer first: {TRANSFORMS}", "NAME")] = None
    fit_on: Annotated[
        Any,
        Flag("Fit the transform on this store. By default it is fitted on all rows of the store being read.", "STORE"),
    ] = None


class WorkFlags(Flags, group="Running"):
    threads: ThreadsFlag = None
    quiet: QuietFlag = False


class StudyFlags(WorkFlags, group="Saving"):
    output: Annotated[PathLike | None, Flag("Also save the result, as JSON for `report --results`.", "FILE")] = None
    plot: Annotated[PathLike | None, Flag("Draw the result, as PNG, SVG or PDF.", "FILE")] = None
    overwrite: OverwriteFlag = False


Work = TypeVar("Work", bound=WorkFlags)
Result = TypeVar("Result")


def within_threads(function: Callable[[Work], Result]) -> Callable[[Work], Result]:
    """Make `--threads` hold for a function whose only threads are those of Arrow and NumPy."""

    @functools.wraps(function)
    def limited(flags: Work) -> Result:
        with limited_threads(flags.threads):
            return function(flags)

    return limited
