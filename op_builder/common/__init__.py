"""What the builders share. Nothing here knows any one op."""
