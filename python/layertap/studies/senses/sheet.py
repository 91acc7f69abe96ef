from layertap.studies.senses.results import Senses as senses_sheet  # MOVED  # noqa: F401
