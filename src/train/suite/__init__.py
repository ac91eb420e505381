"""Lists of runs, each judged against its golden values."""
