"""A constraint goes from a schema to a regex, and then to automata over bytes and over tokens."""
