"""Manifests with named columns: CSV, TSV, JSON and JSON lines."""
