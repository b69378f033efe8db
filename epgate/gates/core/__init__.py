"""What a gate is: its cases, comparisons and drivers, and the catalogue of them all."""
