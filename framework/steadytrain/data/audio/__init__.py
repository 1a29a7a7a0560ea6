"""Audio files, commands and recordings."""
