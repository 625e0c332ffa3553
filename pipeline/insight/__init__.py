"""Looking at data for `init`, and at runs for `inspect` and `report`."""
