"""What is told of a run: its report, its summary, and the forms that it can be shared in."""
