from layertap_engine.store.state import DamagedManifest as DamagedManifest  # MOVED  # noqa
from layertap_engine.store.state import Plan as Plan  # MOVED
from layertap_engine.store.state import read_plans as read_plans  # MOVED
from layertap_engine.store.state import read_commit as read_commit  # MOVED
