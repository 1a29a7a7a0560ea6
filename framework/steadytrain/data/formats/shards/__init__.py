"""Parquet and tar shards."""
