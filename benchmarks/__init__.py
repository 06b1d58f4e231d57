"""Speed, memory and endurance measurements. docs/performance.md has the results."""
