"""Whatever is scored. Naming one is quick; loading it is a step of its own."""
