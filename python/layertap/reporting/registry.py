from layertap.reporting.saved import load_result as load_result  # MOVED  # noqa: I001
from layertap.reporting.saved import sheets_of as sheets_of  # MOVED
