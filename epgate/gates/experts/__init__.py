"""Gates for subjects that run the experts: kind `experts` in one process, and kind `layer` on ranks."""
