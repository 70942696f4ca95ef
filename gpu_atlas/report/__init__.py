"""Self-contained HTML reports. Each plot is a function that returns a Matplotlib figure."""
