"""What all other packages use: patches, the user's source and lines, and the ledger of choices."""
