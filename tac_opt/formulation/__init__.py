"""From a model, a profile and the user's settings to a `Problem`."""
