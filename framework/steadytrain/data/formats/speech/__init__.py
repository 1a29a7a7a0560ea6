"""The layouts and manifests of speech corpora."""
