"""What users write and keep: settings, plans and cost files."""
