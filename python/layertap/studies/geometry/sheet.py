from layertap.studies.geometry.results import Comparison as comparison_sheet  # MOVED  # noqa: F401, I001
from layertap.studies.geometry.results import Geometry as geometry_sheet  # MOVED  # noqa: F401
