"""Stored trees as folders that a sandbox can mount, and the way back from a folder to a tree."""

from .base import Ages
from .capture import Capture, CaptureError, Skip
from .draft import Draft
from .pool import Snapshot, Snapshots, View

__all__ = ["Ages", "Capture", "CaptureError", "Draft", "Skip", "Snapshot", "Snapshots", "View"]
