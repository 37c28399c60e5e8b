"""Simulated nodes, servers and stand-ins that the tests, the benchmarks and the chaos command share."""
