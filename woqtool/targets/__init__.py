"""The things that can be scored. Naming one is quick, and loading it is a separate step."""
