"""From the user's request to a priced `Problem`."""
