from layertap_engine.store.labels import LabelFile as LabelFile  # MOVED  # noqa
from layertap_engine.store.labels import label_entries as label_entries  # MOVED
from layertap_engine.store.labels import with_stored_labels as with_stored_labels  # MOVED
from layertap_engine.store.labels import without_damaged_labels as without_damaged_labels  # MOVED
from layertap_engine.store.labels import write_labels as write_labels  # MOVED
