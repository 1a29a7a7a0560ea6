"""Speech corpora: their utterances, index and dataset."""
