"""Conversations: the forms that a row can hold, and the template that turns one into tokens."""
