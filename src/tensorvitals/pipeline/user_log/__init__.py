"""From what the user logs to records: sorting out values, epochs, and intervals."""
