"""Models with seeded weights, for `bench --report`, the benchmarks and the tests."""
