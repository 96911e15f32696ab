"""From downloads, folders and rosters to submissions and people."""
