from layertap_engine.system.files import drafting as drafting  # MOVED  # noqa
from layertap_engine.system.files import locked_draft as guarded_draft  # MOVED  # noqa
from layertap_engine.system.files import remove_live_drafts as remove_live_drafts  # MOVED
from layertap_engine.system.files import publish as publish  # MOVED
from layertap_engine.system.files import publishing as publishing  # MOVED
from layertap_engine.system.files import publish_text as publish_text  # MOVED
from layertap_engine.system.files import checksum as checksum  # MOVED
from layertap_engine.system.files import remove_drafts as remove_drafts  # MOVED
