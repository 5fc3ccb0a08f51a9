"""`woq serve`: OpenAI's HTTP API on top of the scheduler."""
