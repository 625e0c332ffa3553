"""Moving data: config, sources, encoding, routing, stages, runners and the run folder."""
