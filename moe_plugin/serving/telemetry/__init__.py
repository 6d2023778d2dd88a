"""What a worker reports while it loads and serves, in the log and in /metrics."""
