"""Other tools' logs. Each format's module gives a `Log`, and one reader serves them all."""
