"""Plans: their models, reading and checking them, and expanding them into contracts."""
