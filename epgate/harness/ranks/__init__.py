"""The processes that load a subject, and the supervisor's side of them."""
