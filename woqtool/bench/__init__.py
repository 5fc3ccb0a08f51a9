"""Benchmarks, which compare woq's speed with the machine's limits and with other libraries."""
