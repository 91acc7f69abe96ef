"""The flags of `stats`."""

from layertap.analysis.flags import SpaceFlags, WorkFlags
from layertap_engine.config.declare import flag, like


class StatsFlags(SpaceFlags):
    top: int | None = flag(3, "How many dimensions to list.")
    seed: int = like(WorkFlags, "Not needed: these figures are exact.", hidden=True)
