"""The token store: a source's tokens on disk, built once and checked when it is opened."""
