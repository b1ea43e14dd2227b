"""From a path or a Hub name to documents: finding files, their formats, archives and the Hub."""
