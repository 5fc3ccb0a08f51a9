"""`woq serve`: OpenAI's API over the scheduler."""
