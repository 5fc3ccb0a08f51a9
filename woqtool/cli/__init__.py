"""The command line. Each command parses, calls and prints, and imports what is slow only when it runs."""
