"""From stored documents to rows: holding some out, packing the rest, and their order."""
