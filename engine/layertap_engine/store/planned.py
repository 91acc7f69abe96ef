from layertap_engine.store.state import StoreState as PlannedStore  # MOVED  # noqa
