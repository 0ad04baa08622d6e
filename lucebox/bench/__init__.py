"""Benchmarks of the engine alone, and of any compatible server over HTTP."""
