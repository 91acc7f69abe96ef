from layertap_engine.tokenize.row_batches import RowBatch as Job  # MOVED  # noqa
from layertap_engine.tokenize.row_batches import pack_rows as pack_jobs  # MOVED  # noqa
