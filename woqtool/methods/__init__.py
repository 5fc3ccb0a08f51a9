"""The ways of choosing codes."""
