"""Tools that look into a step more closely than its statistics do."""
