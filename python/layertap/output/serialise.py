from layertap.output.results import to_json as to_json  # MOVED
