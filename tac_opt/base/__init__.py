"""What every layer needs: errors, wording, files, the clock and child processes."""
