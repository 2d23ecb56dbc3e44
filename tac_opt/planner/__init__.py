"""From a request to a plan: baselines, the search, and the reasons for its result."""
