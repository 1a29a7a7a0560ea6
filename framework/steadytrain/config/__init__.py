"""The config's sections, its validation, and its composition from files and overrides."""
