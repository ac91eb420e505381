"""What a run records besides `metrics.jsonl`: trackers and profiles."""
