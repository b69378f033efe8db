"""Options to plan to ranks to results to report."""
