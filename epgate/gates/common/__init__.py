"""The questions that several kinds are asked, each written once against `Driver`."""
