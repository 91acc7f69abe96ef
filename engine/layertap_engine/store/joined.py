from layertap_engine.store.contents import JoinedContents as Joined  # MOVED  # noqa
