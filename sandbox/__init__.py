"""Snapshots and isolation. This package knows commands and trees, not contracts."""
