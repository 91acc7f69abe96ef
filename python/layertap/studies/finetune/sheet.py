from layertap.studies.finetune.results import Finetuned as finetune_sheet  # MOVED  # noqa: F401
