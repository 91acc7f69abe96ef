from layertap_engine.store.labels import LabelSource as LabelSource  # MOVED  # noqa
from layertap_engine.store.labels import LabelsInMemory as LabelsInMemory  # MOVED
from layertap_engine.store.labels import WithLabels as WithLabels  # MOVED
from layertap_engine.store.labels import split_labels as unwrapped  # MOVED  # noqa
from layertap_engine.store.labels import label_columns as label_columns  # MOVED
