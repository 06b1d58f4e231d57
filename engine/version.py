"""The package version, defined here so that it is also known in an uninstalled clone."""

VERSION = "0.2.0"
