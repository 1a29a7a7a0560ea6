"""Image corpora, with classes or with captions."""
