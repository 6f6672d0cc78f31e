"""Adapters turn the work that a contract names into the command line that a sandbox runs."""
