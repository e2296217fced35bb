"""Running other packs' cache nodes as ours, where those packs are missing."""
