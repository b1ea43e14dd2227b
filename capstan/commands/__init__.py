"""The commands. Each reads its keys and calls the code below it."""
