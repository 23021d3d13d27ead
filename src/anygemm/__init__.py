"""Matrix multiplication with no slow cases."""
