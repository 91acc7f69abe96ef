from layertap_engine.store.writing import existing_store as existing_store  # MOVED  # noqa
from layertap_engine.store.writing import claim as claim  # MOVED
from layertap_engine.store.writing import delete_store as clear  # MOVED  # noqa
from layertap_engine.store.writing import abandon_append as abandon_append  # MOVED
