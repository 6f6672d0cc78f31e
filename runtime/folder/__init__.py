"""The user's folder: importing it, and writing a result to it."""
