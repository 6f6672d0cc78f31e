"""One session of one agent: `access` finds its key on the driver, and `run` does the rest on a worker."""
