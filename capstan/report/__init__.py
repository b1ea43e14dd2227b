"""Reading run folders, and comparing them in tables and plots."""
