from layertap.studies.position.results import PositionEmbeddings as embeddings_sheet  # MOVED  # noqa: F401, I001
from layertap.studies.position.results import PositionProbe as position_sheet  # MOVED  # noqa: F401
from layertap.studies.position.results import Reordering as reordering_sheet  # MOVED  # noqa: F401
