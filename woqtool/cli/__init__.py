"""The command line. A command parses arguments, calls the library and prints. It defers slow imports until it runs."""
