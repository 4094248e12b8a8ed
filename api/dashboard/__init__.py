"""The dashboard: its files in `static/`, and the private routes that only it uses."""
