from layertap.studies.attention.results import Attention as attention_sheet  # MOVED  # noqa: F401
