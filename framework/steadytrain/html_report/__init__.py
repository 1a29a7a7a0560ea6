"""report.html: what a run did, or how runs compare, in one file that opens offline."""
