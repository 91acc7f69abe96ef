from layertap.analysis.raw_text import open_records as open_records  # MOVED
