"""Record a run as golden, and judge later runs against it."""
