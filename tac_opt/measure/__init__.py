"""Real op support and costs: measured here, or imported from a phone or a compiler."""
