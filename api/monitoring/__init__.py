"""What an operator watches: logs, Prometheus metrics, and the requests under way."""
