from layertap_engine.config.layers import Site as Site  # MOVED  # noqa
from layertap_engine.config.layers import Sites as Sites  # MOVED
from layertap_engine.config.layers import SITES as SITES  # MOVED
from layertap_engine.config.layers import SCORE as SCORE  # MOVED
from layertap_engine.config.layers import Tap as Tap  # MOVED
from layertap_engine.config.layers import HasSiteAndLayer as Placed  # MOVED  # noqa
from layertap_engine.config.layers import place_name as place_name  # MOVED
from layertap_engine.config.layers import taps_of as taps_of  # MOVED
from layertap_engine.config.layers import group_by_width as by_width  # MOVED  # noqa
from layertap_engine.config.layers import parse_sites as parse_sites  # MOVED
