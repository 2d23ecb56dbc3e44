"""The parts of `benchmarks.phone_profiles`."""
