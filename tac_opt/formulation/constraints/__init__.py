"""The user's filters and pins: which devices each op may take."""
