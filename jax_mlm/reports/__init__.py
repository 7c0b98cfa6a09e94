"""The HTML report, and the sample predictions that it shows."""
