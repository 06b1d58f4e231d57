"""From text to tokens and back, without torch."""
