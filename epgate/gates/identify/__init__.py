"""What `identify` asks of a subject. These modules record its answers, and judge none of them."""
