"""Matrix multiplication. The kernel depends only on the hardware, the library versions and two variables."""
