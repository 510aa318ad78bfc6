"""The public calls: from their arguments to a recording, and from that to a file or a module."""
