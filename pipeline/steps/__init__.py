"""The steps of a job: open, survey, route, sample, tune, fit or score, and rank."""
