"""What is tested. A trainer can use the kernels and transports without the harness."""
