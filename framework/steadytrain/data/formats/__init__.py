"""Every reader of users' corpora, and all guessing of columns, units, splits and layouts."""
