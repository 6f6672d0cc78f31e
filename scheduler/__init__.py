"""Path sets, conflicts, the ready queue and placement. This package knows jobs, not agents or sandboxes."""
