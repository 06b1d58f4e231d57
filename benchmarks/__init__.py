"""These programs measure speed, memory and endurance. docs/performance.md has the results."""
